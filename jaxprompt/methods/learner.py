"""A method applied to a backbone: rows in, class logits out. `fitting.py` trains one."""

import zlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from numpy.random import Generator

from jaxprompt.data.labels import Label
from jaxprompt.engine import hardware
from jaxprompt.engine.changes import apply_changes
from jaxprompt.engine.network import WORD_IDS, Head, Network
from jaxprompt.engine.objective import Visit
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.prediction import Output, for_prediction, predict
from jaxprompt.errors import JaxpromptError
from jaxprompt.functional import average_log_probs
from jaxprompt.methods.composition import Method
from jaxprompt.methods.heads import WORD_WEIGHTS, VectorHead, WordHead
from jaxprompt.methods.memory import Memory, row_text
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.models import Backbone, Params, Precision, Source, read_backbone
from jaxprompt.prompts.encoding import Answered, Example, Filler, Passes, Row
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import Verbalizer, build_verbalizer

Rewrite: TypeAlias = Callable[[Network, Params, Sequence[Example]], tuple[Network, Params, Sequence[Example]]]
"""Turns a prediction into a cheaper one with the same result."""


@dataclass(frozen=True)
class Task:
    """What is asked of the backbone."""

    method: Method
    template: Template
    classes: tuple[Label, ...]
    words: tuple[tuple[str, ...], ...] | None
    """Each class's label words; None for learned class vectors."""
    max_length: int
    seed: int = 0
    views: tuple[Template, ...] = ()


class Learner:
    """Making one checks the prompt against the tokenizer. The weights are read when they are first needed."""

    def __init__(self, source: Source, task: Task, tokenizer: Tokenizer | None = None) -> None:
        hardware.keep_compilations()
        hardware.release_crowded_compilations()
        self.source, self.task, self.tokenizer = source, task, tokenizer or Tokenizer(source)
        self.precision: Precision = "float32"
        self.placement = Placement()
        self.changes: Params = {}
        """What training made."""
        self.memory: Memory | None = None
        self._ready: tuple[Network, Params] | None = None

        method, template = task.method, task.template
        self.head: Head = VectorHead()
        self.passes: Passes = [[1] * template.masks]
        self.verbalizer: Verbalizer | None = None
        if task.words is not None:
            words, features = (
                dict(zip(task.classes, task.words, strict=True)),
                any(part.reads_features for part in method),
            )
            self.verbalizer = build_verbalizer(words, self.tokenizer, template.masks, single_first=features)
            if any(part.soft_verbalizer for part in method):
                self.head = VectorHead(uses_mlm=True)
            else:
                self.head, self.passes = WordHead(self.verbalizer.needs_vocabulary), self.verbalizer.passes
        self.answers = self.verbalizer.answers if self.verbalizer else []

        if template.soft and not method.filling(SOFT_SLOT):
            raise JaxpromptError("{soft} needs a method that trains it: 'soft-prompt', 'p-tuning' or 'warp'.")
        for part in method:
            template = part.soften(template, self.tokenizer)
        tail = [token for part in method for token in part.tail(self.answers)]
        self.filler = Filler(template, self.tokenizer, task.max_length, tail)
        self.filler.room(max(map(sum, self.passes)))

    @cached_property
    def backbone(self) -> Backbone:
        return read_backbone(self.source, self.task.method.framing.uses_mask, self.placement.put_array)

    @property
    def network(self) -> Network:
        config = replace(self.source.config, mlm_head=self.task.method.framing.uses_mask)
        return Network(config, self.head, self.precision, self.task.method.components, self.placement)

    @property
    def label_tokens(self) -> int:
        return len(self.verbalizer.word_ids) if self.verbalizer and isinstance(self.head, WordHead) else 0

    def untrained_copy(self, seed: int, views: tuple[Template, ...]) -> Self:
        """It shares the tokenizer, the memory and, if it has been read, the backbone."""
        other = copy(self)
        other.task = replace(self.task, seed=seed, views=views)
        other.adopt({}, self.memory)
        return other

    def adopt(self, changes: Params, memory: Memory | None) -> None:
        self.changes, self.memory, self._ready = changes, memory, None

    def remembered(self) -> Memory:
        assert self.memory is not None, "no component of this method keeps examples"
        return self.memory

    def params(self) -> Params:
        """Every array of the model, in float32 and on its devices."""
        fixed = self.memory.params() if self.memory else {}
        if self.verbalizer and isinstance(self.head, WordHead):
            fixed |= {WORD_IDS: self.verbalizer.word_ids, WORD_WEIGHTS: self.verbalizer.weights}
        put = self.placement.put
        return put(apply_changes(put(self.backbone.params), put(self.changes)) | fixed)

    def filler_for(self, view: Template) -> Filler:
        """For another template of the same fields. It shares only the trained tokens that open the prompt."""
        leading = [piece for piece in self.filler.template.soft if piece.leads]
        return Filler(
            replace(view, pieces=(*leading, *view.pieces)), self.tokenizer, self.task.max_length, self.filler.tail
        )

    def visit_randoms(self, visits: Sequence[Visit], stream: int = 0) -> list[Generator]:
        """Randomness for training. It follows the example and the step, and not the batch."""
        return [np.random.default_rng([self.task.seed, 0, stream, *visit]) for visit in visits]

    def demonstrations(
        self, rows: Sequence[Row], randoms: Sequence[Generator] | None = None, draws: int = 1
    ) -> list[list[Answered]]:
        """What to show after each of `rows`, repeated `draws` times. Without `randoms`, a row's text decides."""
        if (context := self.task.method.filling("context")) is None:
            return []
        if randoms is None:
            marks = [zlib.crc32(row_text(row).encode(errors="replace")) for row in rows]
            randoms = [
                np.random.default_rng([self.task.seed, 1, draw, mark]) for draw in range(draws) for mark in marks
            ]
        memory, chosen = self.remembered(), context.demonstrate(self, list(rows) * draws, randoms)
        return [[Answered(memory.rows[at], self.answers[memory.labels[at]]) for at in own] for own in chosen]

    def examples(self, rows: Sequence[Row], draws: int = 1) -> list[Example]:
        """The prompts of `rows`, draw after draw."""
        return self.filler.examples(list(rows) * draws, self.passes, self.demonstrations(rows, draws=draws))

    def draws(self, dev: bool = False) -> int:
        return max(part.draws(dev) for part in self.task.method)

    def run(
        self,
        examples: Sequence[Example],
        output: Output,
        progress: Callable[[int], object] = lambda done: None,
        rewrite: Rewrite | None = None,
    ) -> np.ndarray:
        network = self.network
        if self._ready is None or self._ready[0] != network:
            self._ready = network, for_prediction(network, self.params())
        work = rewrite(*self._ready, examples) if rewrite else (*self._ready, examples)
        return predict(*work, output, progress)

    def logits(
        self, rows: Sequence[Row], progress: Callable[[int], object] = lambda done: None, rewrite: Rewrite | None = None
    ) -> np.ndarray:
        draws = self.draws()
        logits = self.run(self.examples(rows, draws), Network.adjusted_logits, progress, rewrite)
        return logits if draws == 1 else np.asarray(average_log_probs(logits.reshape(draws, len(rows), -1)))

    def arrays_for(self, rows: Sequence[Row]) -> Params:
        """What the components keep beside each of these rows."""
        return {name: array for part in self.task.method for name, array in part.remember(self, rows).items()}
