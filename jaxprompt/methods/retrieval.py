"""RetroPrompt (Chen et al. 2022): a store of the training examples guides the loss, the input and the prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt import functional as F
from jaxprompt.engine.network import Injection, Network
from jaxprompt.engine.placement import STORE_KEYS
from jaxprompt.engine.prediction import Progress
from jaxprompt.engine.training.objective import Objective, Refresh
from jaxprompt.methods.core.component import CORRECTION_SLOT, EXAMPLES_SLOT, Component
from jaxprompt.methods.core.heads import class_count
from jaxprompt.methods.core.memory import STORE_LABELS, LabelledRows, new_memory
from jaxprompt.methods.core.method import FitContext
from jaxprompt.methods.core.prompt_bias import is_imbalanced, offsets_for_shares, predicted_shares, sample_of
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch

_OFFSETS = "retrieval.offsets"
_FIRST_SLOT = -(2**20)  # class c's retrieved vector has the id _FIRST_SLOT - c, far from any soft token's


@dataclass(frozen=True)
class Retrieval(Component):
    """RetroPrompt's kNN-guided loss, neural demonstrations and kNN interpolation, over the stored examples."""

    name = "retrieval"
    needs_mask = needs_masked_model = keeps_examples = reads_features = learns_unlabelled = True

    k: int | None = None
    """The number of neighbours that vote. The default is 16, or 256 with no labels."""
    weight: float | None = None
    """The weight of the neighbours' vote in the prediction. The default is 0.2, or 0.7 with no labels."""
    temperature: float | None = None
    """The temperature that divides the neighbours' inner products. The default is 1, or 10 with no labels."""
    beta: float = 1e-4
    """How much an example's weight in the loss grows for each nat of the kNN vote's loss on that example."""
    cap: float = 100.0
    """The value, in nats, at which the kNN vote's loss is clipped."""
    neural: bool | None = None
    """Whether to add neural demonstrations, which cost a second forward pass.

    By default they are used only when there are labelled rows and label words, and all layers are tuned.
    """
    per_class: int = 8
    """The number of neighbours that are averaged in each class's neural demonstration."""
    standardise: bool = False
    """Whether those neighbours are weighted by standardised scores, as in the authors' code, rather than raw ones."""
    centre: bool = True
    """Whether to remove the prompt's bias before pseudo-labelling unlabelled texts. The paper does not."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature != 0, "temperature must be above 0")
        self.require((self.weight or 0) <= 1, "weight must be at most 1")

    @property
    def slots(self) -> set[str]:
        return {"store", CORRECTION_SLOT, EXAMPLES_SLOT}

    @property
    def changes_input(self) -> bool:
        return bool(self.neural)

    def settled(self, context: FitContext) -> Self:
        self.require(context.has_words or not self.neural, "neural demonstrations need label words")
        self.require(context.labelled or not self.neural, "neural demonstrations need labelled rows")
        return replace(
            self,
            k=self.k or (16 if context.labelled else 256),
            temperature=self.temperature or (1.0 if context.labelled else 10.0),
            weight=(0.2 if context.labelled else 0.7) if self.weight is None else self.weight,
            neural=context.labelled and context.has_words and context.tunes_all_layers
            if self.neural is None
            else self.neural,
        )

    def learn_unlabelled(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> None:
        """Store the rows, pseudo-labelled by the untrained model. The model's weights do not change."""
        both = model.run(model.examples(rows), keys_and_logits, progress)
        keys, logits = np.split(both, [model.source.config.width], axis=1)
        imbalanced = self.centre and is_imbalanced(model.plain(), rows, logits)
        # The kNN vote already favours common classes, so half of the mean logit is removed even for imbalanced texts.
        removed = 0.5 if imbalanced else float(self.centre)
        memory = new_memory(LabelledRows(rows, (logits - removed * logits.mean(axis=0)).argmax(axis=1)))
        model.set_state({}, memory := replace(memory, arrays={STORE_KEYS: keys.copy()}))
        if imbalanced:  # the vote must not make the common class rarer than the prompt found it
            voted, shares = model.logits(sample_of(rows, model.task.seed)), predicted_shares(logits)
            if predicted_shares(voted)[shares.argmax()] < shares.max():
                model.set_state({_OFFSETS: offsets_for_shares(voted, shares)}, memory)

    def tail(self, answers: Sequence[Sequence[list[int]]]) -> list[int]:
        """Return, for each class, a placeholder id for its retrieved vector and the first token of its label word."""
        pairs = ((_FIRST_SLOT - label, word[0][0]) for label, word in enumerate(answers))
        return [token for pair in pairs for token in pair] if self.neural else []

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        return replace(objective, refresh=Refresh(STORE_KEYS, objective.examples, store_keys))

    def remember(self, model: ModelLike, rows: Sequence[Row]) -> Params:
        return {STORE_KEYS: model.run(model.examples(rows), store_keys)}

    def inject(self, network: Network, params: Params, batch: Batch, training: bool) -> Injection | None:
        if not self.neural:
            return None

        def by_class(asked: tuple, stored: tuple, axis_name: str | None) -> tuple[Array, Array]:
            return F.knn_search_by_class(
                asked[0], stored[0], stored[1], class_count(params), per_class, exclude=asked[1], axis_name=axis_name
            )

        keys, per_class = params[STORE_KEYS], min(self.per_class, len(params[STORE_LABELS]))
        queries = store_keys(network, lax.stop_gradient(params), batch)
        excluded = batch.indices if training else None
        scores, found = network.placement.over_rows(by_class, (queries, excluded), (keys, _padded_labels(params)))
        vectors = F.neural_demonstrations(scores, keys[found], standardise=self.standardise)
        slots = jnp.asarray(batch.tokens.ids) <= _FIRST_SLOT
        places = batch.owners, jnp.where(slots, _FIRST_SLOT - batch.tokens.ids, 0)
        return Injection(_hide(batch, slots & (found[..., 0] < 0)[places]), slots, vectors[places])

    def weigh(
        self, network: Network, params: Params, batch: Batch, hidden: Array, labels: Array, losses: Array
    ) -> Array:
        votes = self._votes(network, params, lax.stop_gradient(hidden), batch.indices)
        return F.knn_guided_loss(losses, votes, labels, beta=self.beta, cap=self.cap)

    def adjust(self, network: Network, params: Params, hidden: Array, logits: Array) -> Array:
        mixed = F.knn_interpolate(jax.nn.log_softmax(logits), self._votes(network, params, hidden), self.weight or 0.0)
        return mixed + params[_OFFSETS][None] if _OFFSETS in params else mixed

    def search(
        self, network: Network, params: Params, hidden: Array, exclude: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Return the scaled scores and the indices of each example's `k` nearest stored examples.

        `exclude` has one stored index for each example to skip, so that a training example does not retrieve itself.
        """
        assert self.k is not None and self.temperature is not None, "the settings have not been settled"
        keys, size = params[STORE_KEYS], len(params[STORE_LABELS])
        k, real = min(self.k, size), None if len(keys) == size else _padded_labels(params) >= 0

        def nearest(asked: tuple, stored: tuple, axis_name: str | None) -> tuple[Array, Array]:
            return F.knn_search(asked[0], stored[0], k, exclude=asked[1], where=stored[1], axis_name=axis_name)

        scores, found = network.placement.over_rows(
            nearest, (_features(network, params, hidden), exclude), (keys, real)
        )
        return scores / self.temperature, found

    def _votes(self, network: Network, params: Params, hidden: Array, exclude: ArrayLike | None = None) -> Array:
        """Return the `[B, C]` log-probabilities of the nearest neighbours' vote."""
        scores, found = self.search(network, params, hidden, exclude)
        return F.knn_log_probs(scores, params[STORE_LABELS][found], class_count(params))


def store_keys(network: Network, params: Params, batch: Batch) -> Array:
    """Return each example's retrieval key, `[B, D]`, from a forward pass without neural demonstrations."""
    slots = jnp.asarray(batch.tokens.ids) <= _FIRST_SLOT
    return _features(network, params, network.read(params, _hide(batch, slots)))


def keys_and_logits(network: Network, params: Params, batch: Batch) -> Array:
    """Return each example's key and class logits from one forward pass, concatenated as `[B, D + C]`."""
    hidden = network.read(params, batch)
    return jnp.concatenate([_features(network, params, hidden), network.classify(params, hidden, batch)], axis=1)


def _padded_labels(params: Params) -> Array:
    """Return the stored labels, with -1 for the padding keys that let the store divide evenly among the devices."""
    labels = params[STORE_LABELS]
    return jnp.pad(labels, (0, len(params[STORE_KEYS]) - len(labels)), constant_values=-1)


def _features(network: Network, params: Params, hidden: Array) -> Array:
    return network.transformer(params).word_features(hidden[:, :1], network.precision)[:, 0]


def _hide(batch: Batch, slots: Array) -> Batch:
    """Return the batch with the positions in `slots`, and the label word after each, turned into padding."""
    sequences = jnp.where(slots | jnp.roll(slots, 1, axis=1), 0, batch.tokens.sequences)
    return batch._replace(tokens=batch.tokens._replace(sequences=sequences))
