"""Template-based NER (Cui et al. 2021): a generative model scores a sentence that gives each span's entity type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxprompt.data.schema.tagged import Entity
from jaxprompt.engine.prediction import Progress
from jaxprompt.methods.core.method import STRATEGY_SLOT, Method
from jaxprompt.predictors.answer_scorer import AnswerScorer
from jaxprompt.predictors.base import require_finite
from jaxprompt.predictors.text_generator import Pairs

_WORDS_AT_ONCE = 64
_CHARACTERS_PER_WORD = 15  # bounds a span, so that a very long web address is never tried as an entity
_FULL_STOPS = (".", "!", "?", "\u3002")
_SENTENCES_AT_ONCE = 64
Span = tuple[int, int]


@dataclass(frozen=True)
class Spans(Method):
    """The settings of template-based NER, which is the method of `EntityTagger`."""

    name = "spans"
    stands_alone = True

    longest: int | None = None
    """The maximum number of words in an entity. The default is the longest training entity's, clipped to 8 to 32."""
    negatives: float = 1.5
    """The number of non-entity spans to train on for each entity. Every sentence contributes at least one."""

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT}

    def covering(self, words: int) -> "Spans":
        """Return a copy with `longest` decided, given the number of words in the longest training entity."""
        return replace(self, longest=self.longest or min(max(words, 8), 32))


class Passage(NamedTuple):
    """A text to tag, and the start and end character offsets of each of its words."""

    text: str
    words: list[Span]


class Window(NamedTuple):
    """The part of a passage that the model reads at once."""

    start: int
    end: int
    words: list[Span]
    first_words: int
    """How many of `words` can start an entity. The rest can only finish one, and also open the next window."""


def resolve_overlaps(spans: Sequence[Span], scores: Sequence[float]) -> list[int]:
    """Return the indices of the spans to keep, in text order. Of two spans that overlap, the higher score wins.

    >>> resolve_overlaps([(0, 2), (1, 3), (3, 4)], [-1.0, -0.5, -2.0])
    [1, 2]
    """
    kept, taken = [], set[int]()
    for at in sorted(range(len(spans)), key=lambda at: -scores[at]):
        if taken.isdisjoint(range(*spans[at])):
            kept.append(at)
            taken.update(range(*spans[at]))
    return sorted(kept, key=spans.__getitem__)


class SpanTagger(AnswerScorer):
    """A predictor that finds entities by scoring "SPAN is a TYPE" against "SPAN is not" for each candidate span."""

    name = "span-tagger"

    @property
    def settings(self) -> Spans:
        return self.task.method.get(Spans)

    def verdicts(self) -> list[str]:
        """Return the phrases that can follow a span: one for each entity type, and lastly one for no entity.

        If one type's name is a prefix of another's, every type's phrase ends in "entity", so that the shorter name does
        not always win.
        """
        closing = any(other.startswith(name) and other != name for name in self.names for other in self.names)
        kinds = (
            f" is {'an' if name[0].lower() in 'aeiou' else 'a'} {name}{' entity' * closing}" for name in self.names
        )
        return [*kinds, " is not"]

    def pairs(self, passages: Sequence[Passage], entities: Sequence[Sequence[Entity]]) -> Pairs:
        """Return the training pairs: one for each entity, and some for randomly chosen non-entity spans."""
        random, verdicts = np.random.default_rng([self.task.seed, 16]), self.verdicts()
        rows, targets = [], []
        for passage, known in zip(passages, entities, strict=True):
            for window in self._windows(passage):
                start, end, words, first_words = window
                inside = {
                    entity[:2]: entity.label
                    for entity in known
                    if start <= entity.start < words[first_words - 1][1] and entity.end <= end
                }
                others = [span for _, span in self._spans(window) if span not in inside]
                count = max(1, int(self.settings.negatives * len(inside) + random.random()))
                labelled_spans = [(span, self.task.classes.index(label)) for span, label in inside.items()]
                labelled_spans += [(others[at], -1) for at in random.permutation(len(others))[:count].tolist()]
                targets += [passage.text[first:last] + verdicts[label] for (first, last), label in labelled_spans]
                rows += [{"text": passage.text[start:end]}] * len(labelled_spans)
        return Pairs(rows, targets)

    def find(self, passages: Sequence[Passage], progress: Progress) -> list[list[tuple[Entity, float]]]:
        """Return each passage's entities, each with the probability of its type among the verdicts on its span."""
        found: list[list[tuple[Entity, float, float]]] = [[] for _ in passages]
        windows = [(at, window) for at, passage in enumerate(passages) for window in self._windows(passage)]
        verdicts, done = list(map(tuple, self.tokenizer.encode(self.verdicts()))), 0
        for group in (windows[at : at + _SENTENCES_AT_ONCE] for at in range(0, len(windows), _SENTENCES_AT_ONCE)):
            spans = [self._spans(window) for _, window in group]
            answers = [
                [
                    (*ids, *verdict)
                    for ids in self.template_encoders[0].encode_targets(
                        [passages[at].text[start:end] for _, (start, end) in window_spans]
                    )
                    for verdict in verdicts
                ]
                for (at, *_), window_spans in zip(group, spans, strict=True)
            ]
            inputs = [passages[at].text[window.start : window.end] for at, window in group]
            scores = self.answer_scores(inputs, answers, lambda count: None)
            for (at, *_), window_spans, scored in zip(group, spans, scores, strict=True):
                require_finite(scored)
                found[at] += self._entities(window_spans, scored.reshape(len(window_spans), len(verdicts)))
            progress(group[-1][0] - done)
            done = group[-1][0]
        progress(len(passages) - done)
        kept = (
            resolve_overlaps([entity[:2] for entity, *_ in candidates], [score for *_, score in candidates])
            for candidates in found
        )
        return [[candidates[at][:2] for at in places] for candidates, places in zip(found, kept, strict=True)]

    def _windows(self, passage: Passage) -> Iterator[Window]:
        """Yield the windows that a passage is read in.

        A window's first words end at the end of a sentence if possible. Windows overlap enough for the longest entity
        to fit.
        """
        words, done = passage.words, 0
        while part := words[done : done + _WORDS_AT_ONCE]:
            stops = [at for at, (start, end) in enumerate(part, 1) if passage.text[start:end] in _FULL_STOPS]
            count = stops[-1] if stops and done + len(part) < len(words) else len(part)
            read = words[done : done + count + self._longest - 1]
            yield Window(read[0][0], read[-1][1], read, count)
            done += count

    @property
    def _longest(self) -> int:
        assert self.settings.longest is not None, "fitting sets `longest`"
        return self.settings.longest

    def _spans(self, window: Window) -> list[tuple[int, Span]]:
        """Return the window's candidate spans, each with the index of its first word."""
        return [
            (first, (start, end))
            for first, (start, _) in enumerate(window.words[: window.first_words])
            for _, end in window.words[first : first + self._longest]
            if 0 < end - start <= _CHARACTERS_PER_WORD * max(self._longest, 8)
        ]

    def _entities(self, spans: Sequence[tuple[int, Span]], scores: np.ndarray) -> list[tuple[Entity, float, float]]:
        """Return the entities among `spans`, each with its probability and its score.

        Of the spans that start at the same word, only the likeliest is considered.
        """
        best: dict[int, int] = {}
        tops, labels = scores.max(axis=1), scores.argmax(axis=1)
        for at in np.argsort(-tops, kind="stable").tolist():
            best.setdefault(spans[at][0], at)
        shares = 1 / np.exp(scores - tops[:, None]).sum(axis=1)
        return [
            (Entity(*spans[at][1], str(self.task.classes[labels[at]])), float(shares[at]), float(tops[at]))
            for at in best.values()
            if labels[at] < len(self.names)
        ]
