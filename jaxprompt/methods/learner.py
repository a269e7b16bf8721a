"""A method applied to a backbone: rows in, class logits out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxprompt.data.labels import Label
from jaxprompt.engine import hardware
from jaxprompt.engine.network import WORD_IDS, Head, Network
from jaxprompt.engine.prediction import for_prediction, predict
from jaxprompt.engine.recipe import Recipe
from jaxprompt.engine.training import History, Labelled, apply_changes, train
from jaxprompt.functional import class_mean_weights
from jaxprompt.methods.composition import Method
from jaxprompt.methods.heads import CLASS_BIASES, CLASS_VECTORS, WORD_WEIGHTS, VectorHead, WordHead
from jaxprompt.models import Backbone, Params, Precision, Source, read_backbone
from jaxprompt.prompts.encoding import Example, Filler, Row
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import build_verbalizer

_ROWS_PER_CLASS_MEAN = 16


@dataclass(frozen=True)
class Task:
    """What is asked of the backbone."""

    method: Method
    template: Template
    classes: tuple[Label, ...]
    words: tuple[tuple[str, ...], ...] | None
    """Each class's label words; None for learned class vectors."""
    max_length: int


class LabelledRows(NamedTuple):
    rows: Sequence[Row]
    labels: np.ndarray


class Learner:
    """Making one checks the prompt against the tokenizer. The weights are read when they are first needed."""

    def __init__(self, source: Source, task: Task) -> None:
        hardware.keep_compilations()
        self.source, self.task = source, task
        self.tokenizer = Tokenizer(source)
        self.filler = Filler(task.template, self.tokenizer, task.max_length)
        self.head: Head = VectorHead()
        self.passes: Sequence[Sequence[int]] = [[1] * task.template.masks]
        self.head_params: Params = {}
        if task.words is not None:
            words = dict(zip(task.classes, task.words, strict=True))
            verbalizer = build_verbalizer(words, self.tokenizer, task.template.masks)
            self.head, self.passes = WordHead(verbalizer.needs_vocabulary), verbalizer.passes
            self.head_params = {
                WORD_IDS: jnp.asarray(verbalizer.word_ids),
                WORD_WEIGHTS: jnp.asarray(verbalizer.weights),
            }
        self.filler.room(max(map(sum, self.passes)))
        self.changes: Params = {}
        """What training made: all that needs saving."""
        self._ready: dict[Precision, Params] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return read_backbone(self.source, mlm_head=self.task.method.framing.uses_mask)

    def adopt(self, changes: Params) -> None:
        self.changes, self._ready = changes, {}

    def params(self, precision: Precision = "float32") -> Params:
        if precision not in self._ready:
            merged = apply_changes(self.backbone.params | self.head_params, self.changes)
            self._ready = {precision: for_prediction(self.network(precision), merged)}
        return self._ready[precision]

    def network(self, precision: Precision) -> Network:
        return Network(self.backbone.config, self.head, precision)

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        return self.filler.examples(rows, self.passes)

    def logits(
        self, rows: Sequence[Row], precision: Precision, progress: Callable[[int], object] = lambda done: None
    ) -> np.ndarray:
        return predict(self.network(precision), self.params(precision), self.examples(rows), progress=progress)

    def fit(
        self,
        data: LabelledRows,
        dev: LabelledRows | None,
        recipe: Recipe,
        seed: int,
        precision: Precision,
        progress: Callable[[History], object],
    ) -> History:
        network, params = self.network(precision), self.backbone.params | self.head_params
        training = Labelled(self.examples(data.rows), data.labels)
        checking = dev and Labelled(self.examples(dev.rows), dev.labels)
        added = self._class_vectors(network, params, training) if self.task.words is None else {}
        changes, history = train(network, params | added, added, training, recipe, seed, checking, progress=progress)
        self.adopt(changes)
        return history

    def _class_vectors(self, network: Network, params: Params, data: Labelled) -> Params:
        """Start as the nearest-mean classifier, so that early steps do not bend the layers to a random head."""
        classes = len(self.task.classes)
        chosen = np.concatenate(
            [np.flatnonzero(data.labels == label)[:_ROWS_PER_CLASS_MEAN] for label in range(classes)]
        )
        hidden = predict(network, params, [data.examples[index] for index in chosen.tolist()], Network.hidden)
        vectors, biases = jax.jit(class_mean_weights, static_argnums=2)(
            hidden.mean(axis=1), data.labels[chosen], classes
        )
        return {CLASS_VECTORS: vectors, CLASS_BIASES: biases}
