"""PTR: a relation as the conjunction of several sub-prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxprompt import functional as F
from jaxprompt.data.labels import Label, is_no_relation
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.methods.core.component import CORRECTION_SLOT, WORDS_SLOT, Component
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead
from jaxprompt.methods.core.protocols import ClassWords
from jaxprompt.models import Params, Precision
from jaxprompt.models.transformer import Transformer
from jaxprompt.prompts.class_names import sub_prompt_words
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.tokenizer import Tokenizer

_UNRELATED = "entity is irrelevant to entity"


@dataclass(frozen=True)
class _SummedHead(WordHead):
    """A head that combines the scores of a relation's words at all of the masks."""

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        return F.ptr_scores(transformer.word_logits(hidden, params[WORD_IDS], precision), _word_at_each_mask(params))


@dataclass(frozen=True)
class Ptr(Component):
    """PTR (Han et al. 2021): a relation is one word at each of several masks, and each mask has a loss of its own."""

    name = "ptr"
    needs_mask = needs_masked_model = supplies_words = first_tokens = True
    needs_labels = False

    @property
    def slots(self) -> set[str]:
        return {WORDS_SLOT, CORRECTION_SLOT}  # The second slot excludes retrieval, which reweights the same loss.

    @property
    def head(self) -> WordHead:
        return _SummedHead()

    def label_words(self, classes: Sequence[Label], given: ClassWords | None, tokenizer: Tokenizer) -> ClassWords:
        self.require(
            all(len(phrases) == 1 for phrases in given or ()),
            "each relation must have exactly one phrase, with a word for each mask",
        )
        return given or tuple(
            (_UNRELATED if is_no_relation(label) else " ".join(sub_prompt_words(label)),) for label in classes
        )

    def weigh(
        self, network: Network, params: Params, batch: Batch, hidden: Array, labels: Array, losses: Array
    ) -> Array:
        logits = network.transformer(params).word_logits(hidden, params[WORD_IDS], network.precision)
        return F.ptr_loss(logits, _word_at_each_mask(params), labels, where=jnp.asarray(batch.indices) >= 0)


def _word_at_each_mask(params: Params) -> Array:
    """Return `[C, masks]` indices into the label tokens: each class's word at each mask."""
    return jnp.argmax(params[WORD_WEIGHTS], axis=1).T
