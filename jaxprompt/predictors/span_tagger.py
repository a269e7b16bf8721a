"""Template-based NER (Cui et al. 2021): the model is asked to say of every span what kind of entity it is."""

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
    """The most words in an entity. By default as many as in the longest training entity, from 8 to 32."""
    negatives: float = 1.5
    """For each entity, how many other spans are trained on. A sentence has one at least."""

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT}

    def covering(self, words: int) -> "Spans":
        """A copy with `longest` decided, given the number of words in the longest training entity."""
        return replace(self, longest=self.longest or min(max(words, 8), 32))


class Passage(NamedTuple):
    text: str
    words: list[Span]


class Window(NamedTuple):
    """The part of a passage that the model reads at once."""

    start: int
    end: int
    words: list[Span]
    first_words: int
    """How many of `words` an entity may start at. The rest let it finish, and also open the next window."""


def resolve_overlaps(spans: Sequence[Span], scores: Sequence[float]) -> list[int]:
    """The places of the spans to keep, in the order of the text. Of two that overlap, the higher score wins.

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
    name = "span-tagger"

    @property
    def settings(self) -> Spans:
        return self.task.method.get(Spans)

    def verdicts(self) -> list[str]:
        """What follows a span: for each type, and last for none. A name that starts another needs its closing word."""
        closing = any(other.startswith(name) and other != name for name in self.names for other in self.names)
        kinds = (
            f" is {'an' if name[0].lower() in 'aeiou' else 'a'} {name}{' entity' * closing}" for name in self.names
        )
        return [*kinds, " is not"]

    def pairs(self, passages: Sequence[Passage], entities: Sequence[Sequence[Entity]]) -> Pairs:
        """The texts to learn: one for each entity, and some for other spans."""
        random, verdicts = np.random.default_rng([self.task.seed, 16]), self.verdicts()
        rows, targets = [], []
        for passage, known in zip(passages, entities, strict=True):
            for window in self._windows(passage):
                start, end, words, first_words = window
                inside = {
                    own[:2]: own.label
                    for own in known
                    if start <= own.start < words[first_words - 1][1] and own.end <= end
                }
                others = [span for _, span in self._spans(window) if span not in inside]
                count = max(1, int(self.settings.negatives * len(inside) + random.random()))
                lessons = [(span, self.task.classes.index(label)) for span, label in inside.items()]
                lessons += [(others[at], -1) for at in random.permutation(len(others))[:count].tolist()]
                targets += [passage.text[first:last] + verdicts[label] for (first, last), label in lessons]
                rows += [{"text": passage.text[start:end]}] * len(lessons)
        return Pairs(rows, targets)

    def find(self, passages: Sequence[Passage], progress: Progress) -> list[list[tuple[Entity, float]]]:
        """Each passage's entities, with the probability of each one's type among the verdicts on its span."""
        found: list[list[tuple[Entity, float, float]]] = [[] for _ in passages]
        windows = [(at, window) for at, passage in enumerate(passages) for window in self._windows(passage)]
        verdicts, done = list(map(tuple, self.tokenizer.encode(self.verdicts()))), 0
        for group in (windows[at : at + _SENTENCES_AT_ONCE] for at in range(0, len(windows), _SENTENCES_AT_ONCE)):
            spans = [self._spans(window) for _, window in group]
            answers = [
                [
                    (*ids, *verdict)
                    for ids in self.template_encoders[0].encode_targets(
                        [passages[at].text[start:end] for _, (start, end) in own]
                    )
                    for verdict in verdicts
                ]
                for (at, *_), own in zip(group, spans, strict=True)
            ]
            inputs = [passages[at].text[window.start : window.end] for at, window in group]
            scores = self.answer_scores(inputs, answers, lambda count: None)
            for (at, *_), own, scored in zip(group, spans, scores, strict=True):
                require_finite(scored)
                found[at] += self._entities(own, scored.reshape(len(own), len(verdicts)))
            progress(group[-1][0] - done)
            done = group[-1][0]
        progress(len(passages) - done)
        kept = (resolve_overlaps([entity[:2] for entity, *_ in own], [score for *_, score in own]) for own in found)
        return [[own[at][:2] for at in places] for own, places in zip(found, kept, strict=True)]

    def _windows(self, passage: Passage) -> Iterator[Window]:
        """A long text is read in parts, which end with a sentence where they can, and then overlap by an entity."""
        words, done = passage.words, 0
        while part := words[done : done + _WORDS_AT_ONCE]:
            stops = [at for at, (start, end) in enumerate(part, 1) if passage.text[start:end] in _FULL_STOPS]
            count = stops[-1] if stops and done + len(part) < len(words) else len(part)
            read = words[done : done + count + self._longest - 1]
            yield Window(read[0][0], read[-1][1], read, count)
            done += count

    @property
    def _longest(self) -> int:
        assert self.settings.longest is not None, "a fit decides it"
        return self.settings.longest

    def _spans(self, window: Window) -> list[tuple[int, Span]]:
        """Each with its first word's number."""
        return [
            (first, (start, end))
            for first, (start, _) in enumerate(window.words[: window.first_words])
            for _, end in window.words[first : first + self._longest]
            if 0 < end - start <= _CHARACTERS_PER_WORD * max(self._longest, 8)
        ]

    def _entities(self, spans: Sequence[tuple[int, Span]], scores: np.ndarray) -> list[tuple[Entity, float, float]]:
        """Each with its probability and its score. Of the spans that start at one word, only the likeliest counts."""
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
