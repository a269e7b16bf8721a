"""KnowPrompt, and its virtual words, which come from the names of relations or of entity types."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt import functional as F
from jaxprompt.data.labels import Label, is_no_relation
from jaxprompt.engine.network import SOFT_VECTORS, Network
from jaxprompt.engine.training.objective import Labelled, Objective, Term, Visit, weighed_loss
from jaxprompt.methods.core.component import WORDS_SLOT, Component
from jaxprompt.methods.core.heads import CLASS_VECTORS
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.protocols import ClassWords, ModelLike
from jaxprompt.methods.soft_prompts import SOFT_SLOT, soft_count
from jaxprompt.models import Params
from jaxprompt.prompts.class_names import type_words
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

_TYPES = "knowprompt.types"
_USUAL_TYPES = " person organization location date country"


@dataclass(frozen=True)
class VirtualWords(Component):
    """Gives each class a trained word, initialised as the mean of its name's tokens. Names may share tokens."""

    name = "virtual-words"
    needs_mask = needs_masked_model = soft_verbalizer = supplies_words = True

    @property
    def slots(self) -> set[str]:
        return {WORDS_SLOT}

    def label_words(self, classes: Sequence[Label], given: ClassWords | None, tokenizer: Tokenizer) -> ClassWords:
        names = list(map(self.spelled, classes))
        # Two names may reduce to the same words, and the classes must still be told apart.
        return given or tuple((name + f" {at}" * (name in names[:at]),) for at, name in enumerate(names))

    def spelled(self, label: Label) -> str:
        """Return the words of a class's name.

        A relation's two directions have the same words, so the subject's word is repeated to tell them apart.
        """
        words = type_words(label)
        return " ".join(words + words[:1] * str(label).endswith(")"))


@dataclass(frozen=True)
class KnowPrompt(VirtualWords):
    """KnowPrompt (Chen et al. 2022): virtual words for the relations, and for the types of the two entities."""

    name = "knowprompt"

    type_words: bool = True
    """Whether to put a trained token on each side of each entity. Without these, frozen layers run only once."""
    structure: float = 0.001
    """The weight of the structured loss, which needs `type_words`. With 0, that loss is not computed."""
    margin: float = 0.3
    """The margin of the structured loss."""

    @property
    def slots(self) -> set[str]:
        return {WORDS_SLOT, SOFT_SLOT} if self.type_words else {WORDS_SLOT}

    @property
    def changes_input(self) -> bool:
        return self.type_words

    def spelled(self, label: Label) -> str:
        return "no relation" if is_no_relation(label) else super().spelled(label)

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        rule = (
            "the template needs one {mask}, and a {soft} on each side of each entity. Add them, or set type_words=false"
        )
        self.require(not self.type_words or (template.soft == [Soft(1)] * 4 and template.masks == 1), rule)
        return template

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        if not self.type_words:
            return {}
        mean = model.backbone.params["embeddings.words"][np.array(model.tokenizer.encode([_USUAL_TYPES])[0])].mean(0)
        return {_TYPES: jnp.stack([mean, mean])}

    def derive(self, params: Params) -> Params:
        return params | {SOFT_VECTORS: jnp.repeat(params[_TYPES], 2, axis=0)} if _TYPES in params else params

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        if not (self.structure and soft_count(model) and self.type_words):
            return objective
        draw = partial(_with_entities_read, model, objective.terms[-1])
        return objective.with_task(Term(_Structured(self.structure, self.margin), draw, "classification and structure"))


def _with_entities_read(model: ModelLike, task: Term, visits: Sequence[Visit]) -> Labelled:
    """Return the task's prompts with five output positions: the mask, the two type words and two random tokens."""
    drawn, examples = task.draw(visits), []
    for (prompt,), random in zip(drawn.examples, model.visit_randoms(visits, stream=3), strict=True):
        others = random.integers(len(prompt.ids), size=2).tolist()
        examples.append(
            (
                prompt._replace(
                    output_positions=[prompt.output_positions[0], prompt.ids.index(-1), prompt.ids.index(-3), *others]
                ),
            )
        )
    return Labelled(examples, drawn.labels)


@dataclass(frozen=True)
class _Structured:
    """The classification loss plus KnowPrompt's weighted structured loss, from one forward pass."""

    weight: float
    margin: float

    def __call__(self, network: Network, params: Params, batch: Batch, labels: Array, key: Array) -> Array:
        hidden, real = network.hidden(params, batch, key), jnp.asarray(batch.indices) >= 0
        corrupted = jnp.stack([hidden[:, 3], params[CLASS_VECTORS][labels], hidden[:, 4]], axis=1)
        structure = F.structured_loss(hidden[:, jnp.array([1, 0, 2])], corrupted, margin=self.margin, where=real)
        return weighed_loss(network, params, batch, hidden[:, :1], labels) + self.weight * structure.mean(where=real)
