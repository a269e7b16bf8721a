"""Fitting and cross-validating the probes of one candidate, which is one choice of frozen models and prompt."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.methods.core.memory import LabelledRows, row_text
from jaxprompt.predictors import features
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto import probes, stacking
from jaxprompt.strategies.auto.probes import Probe, Targets
from jaxprompt.strategies.auto.stacking import LabelledFeatures, StackingWeights
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData

ROWS_TO_CHOOSE_ON, _LEAST_OF_A_CLASS = 128, 3
_ROWS_TO_WEIGH_ON = 8192
_ROWS_PER_CHECKPOINT = 2048
_MOST_ANSWERS = 8
_DECISIVE = 0.7  # a model's few likeliest answers count as label words if they have this share of its answers


class ReaderFeatures(NamedTuple):
    """A frozen model (a reader), and the features that it extracted from the training and dev rows."""

    reader: PromptModel
    train: np.ndarray
    dev: np.ndarray
    names: np.ndarray | None
    """The `[C, D]` mean vector of each class's label words, or None if this reader does not use label words."""


class Candidate(NamedTuple):
    """One choice of frozen models and prompt, with its probes and their cross-validated weights."""

    readings: list[ReaderFeatures]
    probes: list[Probe]
    stacking_weights: StackingWeights
    train: LabelledFeatures
    found_words: list[str] | None
    """The model's answer that best marks each class, or None if the model's answers vary too much."""


class CandidateFitter:
    """Extracts features with frozen models, and cross-validates probes on them."""

    def __init__(self, runtime: Runtime, data: TrainingData, words: Sequence[Sequence[str]] | None) -> None:
        """`data` must have only the real rows, without those made from the label words of classes with no rows."""
        assert data.train is not None
        self.runtime, self.options, self.data, self.words = runtime, runtime.options, data, words
        self.exclusive = data.sets is None
        self._has_rows = np.asarray(self.targets(data.train).matrix.any(axis=0))

    def targets(self, data: LabelledRows) -> Targets:
        """Return the labels as an `[N, C]` indicator matrix."""
        matrix = np.arange(len(self.data.classes)) == data.labels[:, None] if self.exclusive else data.labels
        return Targets(matrix.astype(np.float32), self.exclusive)

    def features(self, readers: Sequence[PromptModel], rows: Sequence[Row]) -> list[np.ndarray]:
        """Return each reader's `[N, D]` features. With checkpoints, they are computed and saved a part at a time."""
        size = len(rows) if self.options.checkpoint is None else _ROWS_PER_CHECKPOINT
        parts = []
        with progress_bar(self.options.verbose, "Reading", len(rows) * len(readers), "prompt") as bar:
            for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                compute = partial(
                    features.read_features, readers, part, lambda done: (bar.update(done), self.runtime.tick())
                )
                parts.append(self.runtime.resumable(partial(_identity, readers, part), compute))
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def read(self, readers: Sequence[PromptModel], train: Sequence[Row], dev: Sequence[Row]) -> list[ReaderFeatures]:
        """Return each reader's features for the training rows, the dev rows and the label words."""
        return [
            ReaderFeatures(reader, extracted[: len(train)], extracted[len(train) :], self._name_vectors(reader))
            for reader, extracted in zip(readers, self.features(readers, [*train, *dev]), strict=True)
        ]

    def judge(self, readings: list[ReaderFeatures], train: LabelledRows, dev: LabelledRows | None) -> Candidate:
        """Build the probes for these readers' features, and weigh the probes by cross-validation."""
        labelled = LabelledFeatures(
            np.concatenate([self._aligned(reading, train) for reading in readings], axis=1), self.targets(train)
        )
        checking = dev and LabelledFeatures(
            np.concatenate([reading.dev for reading in readings], axis=1), self.targets(dev)
        )
        all_probes, found_words = _probes(readings, labelled)
        indices = sample_indices(labelled.targets, self.options.seed, _ROWS_TO_WEIGH_ON)
        some = LabelledFeatures(labelled.features[indices], labelled.targets.only(indices))
        folds = stacking.assign_folds(some.targets, list(map(row_text, train.only(indices).rows)), self.options.seed)
        return Candidate(readings, all_probes, stacking.weigh(all_probes, some, folds, checking), labelled, found_words)

    def _aligned(self, reading: ReaderFeatures, train: LabelledRows) -> np.ndarray:
        """Return the training features, with the rows that were made from a class's words moved among the real rows.

        A description does not look like the texts that it describes. So its offset from the other classes' words is
        scaled by how well such offsets predict those classes' mean features, and is added to the real rows' mean.
        """
        matrix = self.targets(train).matrix
        made_up = matrix[:, ~self._has_rows].any(axis=1)
        if not (made_up.any() and self.words):
            return reading.train
        real = matrix[~made_up][:, self._has_rows]
        means = real.T @ reading.train[~made_up] / real.sum(axis=0)[:, None]
        words = list(compress(self.words, self._has_rows))
        rows = [{self.data.fields[0]: word} for choices in words for word in choices]
        vectors = iter(features.read_features([reading.reader], rows)[0])
        described = np.stack([np.mean([next(vectors) for _ in choices], axis=0) for choices in words])
        aligned, middle = reading.train.copy(), features.split_features(reading.reader, means)[0].shape[1]
        for half in (slice(middle), slice(middle, None)):
            offsets = described[:, half] - described[:, half].mean(axis=0)
            slope = max((offsets * means[:, half]).sum(), 0) / ((offsets**2).sum() + 1e-12)
            shift = aligned[made_up, half] - described[:, half].mean(axis=0)
            aligned[made_up, half] = means[:, half].mean(axis=0) + slope * shift
        return aligned

    def _name_vectors(self, reader: PromptModel) -> np.ndarray | None:
        """Return the `[C, D]` mean vector of each class's label words, or None if there are no usable words.

        For pairs of texts, a class name such as "duplicate" is not a likely answer. So the words are used only with a
        prompted reader, and only if the user gave them or the prompt mentions them.
        """
        if not (words := self.words):
            return None
        template = reader.task.template
        offered = self.data.words or all(choices[0] in template.text for choices in words)
        pair = len(template.fields) > 1 and not prompting.given_layout(self.options)
        if pair and not (offered and features.is_prompted(reader)):
            return None
        vectors = iter(features.word_vectors(reader, [word for choices in words for word in choices]))
        return np.stack([np.mean([next(vectors) for _ in choices], axis=0) for choices in words])


def _identity(readers: Sequence[PromptModel], rows: Sequence[Row]) -> Any:
    prompts = [(reader.task.template.text, reader.task.max_length, reader.precision) for reader in readers]
    return [reader.source.version() for reader in readers], prompts, rows


def _probes(readings: Sequence[ReaderFeatures], labelled: LabelledFeatures) -> tuple[list[Probe], list[str] | None]:
    """Return the probes, and the model's answer that best marks each class if it mostly gives the same few answers.

    No probe's projection depends on the labels, so the projections leak no labels into cross-validation.
    """
    all_probes, by_name, found_words, start = [], [], None, 0
    (matrix, exclusive), width = labelled.targets, labelled.features.shape[1]
    for at, (reader, extracted, _, names) in enumerate(readings):
        half, prompted = features.split_features(reader, extracted)[0].shape[1], features.is_prompted(reader)
        first, second = slice(start, start + half), slice(start + half, start := start + extracted.shape[1])
        titles = ("answer state", "text states") if prompted else ("embedding", "middle layer")
        for title, part in zip(titles, (first, second), strict=True):
            all_probes.append(Probe(at, f"regression on the {title}", probes.ridge, part))
            all_probes += [Probe(at, f"discriminant on the {title}", probes.discriminant, part)] * exclusive
        if names is not None:
            projection = probes.word_projection(extracted[:, :half], names)
            all_probes.append(Probe(at, "label words", probes.as_named, first, projection))
            by_name.append(np.pad(projection, ((first.start, width - first.stop), (0, 0))))
        if prompted and exclusive:
            answers, vectors, share = features.likeliest_answers(
                reader, extracted, np.clip(matrix.shape[1], 3, _MOST_ANSWERS)
            )
            if share >= _DECISIVE:
                projection = probes.word_projection(extracted[:, :half], vectors)
                all_probes.append(probe := Probe(at, "pattern of answers", probes.nearest_mean, first, projection))
                means = probes.nearest_mean(probe.inputs(labelled.features), labelled.targets).weights
                found_words = [answers[best] for best in means.argmax(axis=0).tolist()]
    if by_name and exclusive:
        together = np.concatenate(by_name, axis=1)
        all_probes.append(Probe(None, "pattern of label words", probes.nearest_mean, slice(None), together))
    return all_probes, found_words


def sample_indices(targets: Targets, seed: int, most: int = ROWS_TO_CHOOSE_ON) -> np.ndarray:
    """Return the sorted indices of about `most` random rows, which include a few rows of every class."""
    order = np.random.default_rng(seed).permutation(len(targets.matrix))
    few = [order[column[order] > 0][:_LEAST_OF_A_CLASS] for column in targets.matrix.T]
    chosen = np.unique(np.concatenate(few))
    return np.union1d(chosen, order[~np.isin(order, chosen)][: max(0, most - len(chosen))])
