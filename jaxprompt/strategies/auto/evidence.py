"""The list of probes that `auto` stacks, for any set of frozen models."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked import features
from jaxprompt.predictors.stacked.reading import FeatureSettings
from jaxprompt.strategies.auto import probes, readers
from jaxprompt.strategies.auto.probes import ClassNames, Probe
from jaxprompt.strategies.auto.stacking import LabelledFeatures

_MOST_ANSWERS = 8
_DECISIVE = 0.7  # a model's few likeliest answers count as label words if they have this share of its answers


class ReaderFeatures(NamedTuple):
    """A frozen model (a reader), and the features that it extracted."""

    reader: PromptModel
    train: np.ndarray
    dev: np.ndarray
    names: np.ndarray | None
    """The features of each class's label words, read as if they were texts. It is None if there are no such words."""
    answers: np.ndarray | None
    """The `[C, D]` output embedding of each class's label words, or None if they are not answers to a prompt."""

    def vectors(self, settings: FeatureSettings) -> list[tuple[slice, slice]]:
        """Return the columns of the reader's two vectors, for each part of the text."""
        both, second = self.train.shape[1] // len(settings.parts), self.reader.source.config.width
        ends = range(both, self.train.shape[1] + 1, both)
        return [(slice(end - both, end - second), slice(end - second, end)) for end in ends]


def build_probes(
    readings: Sequence[ReaderFeatures], labelled: LabelledFeatures, settings: FeatureSettings, described: bool = False
) -> tuple[list[Probe], list[str] | None]:
    """Return the probes, and the model's answer that best marks each class if it mostly gives the same few answers.

    No probe's projection depends on the labels, so the projections leak no labels into cross-validation.
    """
    found, found_words, start, exclusive = [], None, 0, labelled.targets.exclusive
    first_encoder = int(features.is_prompted(readings[0].reader))
    for at, reading in enumerate(readings):
        of_reader = list(_on_vectors(reading, settings, exclusive))
        if exclusive and reading.reader.source.config.kind != "masked" and features.is_prompted(reading.reader):
            patterns, found_words = _answer_patterns(reading, labelled, reading.vectors(settings)[0][0])
            of_reader += patterns
        if described and exclusive:
            of_reader += _from_descriptions(reading, reading.vectors(settings)[0][0])
        for probe in of_reader:
            columns = slice(start + probe.columns.start, start + probe.columns.stop)
            traits = (*probe.traits, *["later encoder"] * (at > first_encoder))
            found.append(probe._replace(reader=at, columns=columns, traits=traits))
        start += reading.train.shape[1]
    if settings.ngrams:
        rule, name = probes.discriminant if exclusive else probes.ridge, "character n-grams"
        found.append(Probe(name, rule, slice(start, start + settings.ngrams), (name,)))
    return found, found_words


def _on_vectors(reading: ReaderFeatures, settings: FeatureSettings, exclusive: bool) -> Iterator[Probe]:
    """Yield the probes on one reader's vectors. Their columns count from that reader's first feature."""
    prompted = features.is_prompted(reading.reader)
    instructed = ["instructed answer"] * (prompted and reading.reader.source.config.kind != "masked")
    titles = ("answer state", "text states") if prompted else ("embedding", "middle layer")
    for part, vectors in zip(settings.parts, reading.vectors(settings), strict=True):
        of_part, edge = ("", []) if part == "whole" else (f" of the {part}", [part])
        for title, columns in zip(titles, vectors, strict=True):
            name, names = title + of_part, _names(reading, title, columns)
            traits = (title if title == titles[0] else "mean states", *edge)
            yield Probe(name, partial(probes.discriminant, names=names) if exclusive else probes.ridge, columns, traits)
            if names is not None and title == titles[0]:
                projection = probes.word_projection(reading.train[:, columns], names.vectors)
                traits = ("label words", *edge, *instructed)
                yield Probe(f"label words{of_part}", probes.as_named, columns, traits, projection)


def _from_descriptions(reading: ReaderFeatures, columns: slice) -> Iterator[Probe]:
    """Yield the probe that scores each class by its description alone, if the reader can."""
    if reading.answers is not None:
        offsets = reading.answers - reading.answers.mean(axis=0)
        yield Probe("zero-shot answer", probes.as_described, columns, ("zero-shot answer",), offsets.T)
    elif reading.names is not None and not features.is_prompted(reading.reader):
        if reading.reader.source.name == readers.MULTILINGUAL_MODEL:  # it was never trained to compare texts
            return
        vectors = reading.names[:, columns] / np.linalg.norm(reading.names[:, columns], axis=1, keepdims=True)
        offsets = vectors - vectors.mean(axis=0)
        # With this scale, a text that equals a description scores about 1, however closely the encoder packs texts.
        projection = offsets.T / ((offsets**2).sum(axis=1).mean() + 1e-12)
        yield Probe("zero-shot similarity", probes.as_described, columns, ("zero-shot similarity",), projection)


def _names(reading: ReaderFeatures, title: str, columns: slice) -> ClassNames | None:
    if title == "answer state":
        return None if reading.answers is None else ClassNames(reading.answers, are_directions=True)
    return None if reading.names is None else ClassNames(reading.names[:, columns])


def _answer_patterns(
    reading: ReaderFeatures, labelled: LabelledFeatures, columns: slice
) -> tuple[list[Probe], list[str] | None]:
    """Return probes on a generative model's scores for a few answers, and the answer that best marks each class."""
    states, targets, traits = reading.train[:, columns], labelled.targets, ("instructed answer",)
    found, found_words = [], None
    if reading.answers is not None:
        projection = probes.word_projection(states, reading.answers)
        found.append(Probe("pattern of label words", probes.nearest_mean, columns, traits, projection))
    count = np.clip(targets.matrix.shape[1], 3, _MOST_ANSWERS)
    answers, vectors, share = features.likeliest_answers(reading.reader, reading.train, count)
    if share >= _DECISIVE:
        projection = probes.word_projection(states, vectors)
        found.append(Probe("pattern of answers", probes.nearest_mean, columns, traits, projection))
        means = probes.nearest_mean(states @ projection, targets).weights
        found_words = [answers[best] for best in means.argmax(axis=0).tolist()]
    return found, found_words
