"""Template-based NER (Cui et al. 2021): the model is asked to say of every span what kind of entity it is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxprompt.data.tagged import Entity
from jaxprompt.engine.prediction import Progress
from jaxprompt.methods.answering import Answerer
from jaxprompt.methods.author import Pairs
from jaxprompt.methods.procedures import Spans
from jaxprompt.methods.scorer import require_finite

_WORDS_AT_ONCE = 64
_MOST_CHARACTERS = 120  # of a span; a longer one, such as a web address, is never an entity
_SENTENCES_AT_ONCE = 64
Span = tuple[int, int]


class Passage(NamedTuple):
    text: str
    words: list[Span]


def resolve_overlaps(spans: Sequence[Span], scores: Sequence[float]) -> list[int]:
    """The places of the spans to keep, in the order of the text. Of two that overlap, the higher score wins.

    >>> resolve_overlaps([(0, 2), (1, 3), (3, 4)], [-1.0, -0.5, -2.0])
    [1, 2]
    """
    kept: list[int] = []
    for at in sorted(range(len(spans)), key=lambda at: -scores[at]):
        if all(spans[at][1] <= spans[other][0] or spans[other][1] <= spans[at][0] for other in kept):
            kept.append(at)
    return sorted(kept, key=spans.__getitem__)


class SpanScorer(Answerer):
    @property
    def settings(self) -> Spans:
        return next(part for part in self.task.method if isinstance(part, Spans))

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
            for start, end, words in _windows(passage):
                inside = {own[:2]: own.label for own in known if start <= own.start and own.end <= end}
                others = [span for _, span in self._spans(words) if span not in inside]
                count = max(1, int(self.settings.negatives * len(inside) + random.random()))
                lessons = [(span, self.task.classes.index(label)) for span, label in inside.items()]
                lessons += [(others[at], -1) for at in random.permutation(len(others))[:count].tolist()]
                targets += [passage.text[first:last] + verdicts[label] for (first, last), label in lessons]
                rows += [{"text": passage.text[start:end]}] * len(lessons)
        return Pairs(rows, targets)

    def find(self, passages: Sequence[Passage], progress: Progress) -> list[list[tuple[Entity, float]]]:
        """Each passage's entities, with the probability of each one's type among the verdicts on its span."""
        found: list[list[tuple[Entity, float]]] = [[] for _ in passages]
        windows = [(at, *window) for at, passage in enumerate(passages) for window in _windows(passage)]
        verdicts, done = list(map(tuple, self.tokenizer.encode(self.verdicts()))), 0
        for group in (windows[at : at + _SENTENCES_AT_ONCE] for at in range(0, len(windows), _SENTENCES_AT_ONCE)):
            spans = [self._spans(words) for *_, words in group]
            answers = [
                [
                    (*ids, *verdict)
                    for ids in self.fillers[0].encode_targets([passages[at].text[start:end] for _, (start, end) in own])
                    for verdict in verdicts
                ]
                for (at, *_), own in zip(group, spans, strict=True)
            ]
            inputs = [passages[at].text[start:end] for at, start, end, _ in group]
            scores = self.answer_scores(inputs, answers, lambda count: None)
            for (at, *_), own, scored in zip(group, spans, scores, strict=True):
                require_finite(scored)
                found[at] += self._entities(own, scored.reshape(len(own), len(verdicts)))
            progress(group[-1][0] - done)
            done = group[-1][0]
        progress(len(passages) - done)
        return found

    def _spans(self, words: Sequence[Span]) -> list[tuple[int, Span]]:
        """Each with its first word's number."""
        return [
            (first, (start, end))
            for first, (start, _) in enumerate(words)
            for _, end in words[first : first + self.settings.longest]
            if 0 < end - start <= _MOST_CHARACTERS
        ]

    def _entities(self, spans: Sequence[tuple[int, Span]], scores: np.ndarray) -> list[tuple[Entity, float]]:
        """Of the spans that start at one word, only the likeliest verdict on any counts."""
        best: dict[int, int] = {}
        tops, labels = scores.max(axis=1), scores.argmax(axis=1)
        for at in np.argsort(-tops, kind="stable").tolist():
            best.setdefault(spans[at][0], at)
        chosen = [at for at in best.values() if labels[at] < len(self.names)]
        kept = [chosen[nth] for nth in resolve_overlaps([spans[at][1] for at in chosen], tops[chosen].tolist())]
        return [
            (Entity(*spans[at][1], str(self.task.classes[labels[at]])), float(1 / np.exp(scores[at] - tops[at]).sum()))
            for at in kept
        ]


def _windows(passage: Passage) -> Iterator[tuple[int, int, list[Span]]]:
    """A long text is read in parts, which end with a sentence where they can."""
    words, done = passage.words, 0
    while own := words[done : done + _WORDS_AT_ONCE]:
        if done + len(own) < len(words):
            stops = [at for at, (start, end) in enumerate(own, 1) if passage.text[start:end] in ".!?\u3002"]
            own = own[: stops[-1]] if stops else own
        yield own[0][0], own[-1][1], own
        done += len(own)
