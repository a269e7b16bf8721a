"""Fitting and cross-validating the probes of one candidate, which is one choice of frozen models and prompt."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.methods.core.memory import LabelledRows, row_text
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked import features
from jaxprompt.predictors.stacked.reading import FeatureSettings, read_ngrams, read_rows
from jaxprompt.progress import progress_bar
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto import stacking
from jaxprompt.strategies.auto.evidence import ReaderFeatures, build_probes
from jaxprompt.strategies.auto.naming import ClassTexts, class_texts, label_words
from jaxprompt.strategies.auto.probes import Probe, Targets
from jaxprompt.strategies.auto.stacking import LabelledFeatures, StackingWeights
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData

ROWS_TO_CHOOSE_ON, _LEAST_OF_A_CLASS = 128, 3
_ROWS_TO_WEIGH_ON = 8192
_ROWS_PER_CHECKPOINT = 2048
NO_ROWS = LabelledRows([], np.zeros(0, int))


class Candidate(NamedTuple):
    """One choice of frozen models and prompt, with its probes and their cross-validated weights."""

    readings: list[ReaderFeatures]
    probes: list[Probe]
    stacking_weights: StackingWeights
    train: LabelledFeatures
    found_words: list[str] | None
    """The model's answer that best marks each class, or None if the model's answers vary too much."""
    made_up: np.ndarray
    """Which training rows were made from the words of a class that has no real rows."""


class CandidateFitter:
    """Extracts features with frozen models, and cross-validates probes on them."""

    def __init__(self, runtime: Runtime, data: TrainingData, settings: FeatureSettings) -> None:
        """`data` must have only the real rows, without those made from the label words of classes with no rows."""
        self.runtime, self.options, self.data = runtime, runtime.options, data
        self.words, self.texts = label_words(data), class_texts(data)
        self.settings, self.exclusive = settings, data.sets is None
        self._has_rows = np.asarray(self.targets(data.train or NO_ROWS).matrix.any(axis=0))

    def targets(self, data: LabelledRows) -> Targets:
        """Return the labels as an `[N, C]` indicator matrix."""
        matrix = np.arange(len(self.data.classes)) == data.labels[:, None] if self.exclusive else data.labels
        return Targets(matrix.astype(np.float32), self.exclusive, data.weights)

    def features(self, readers: Sequence[PromptModel], rows: Sequence[Row]) -> list[np.ndarray]:
        """Return each reader's `[N, D]` features. With checkpoints, they are computed and saved a part at a time."""
        size = len(rows) if self.options.checkpoint is None else _ROWS_PER_CHECKPOINT
        parts = []
        with progress_bar(self.options.verbose, "Reading", len(rows) * len(readers), "prompt") as bar:
            for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                compute = partial(
                    read_rows, readers, part, self.settings, lambda done: (bar.update(done), self.runtime.tick())
                )
                parts.append(self.runtime.resumable(partial(self._identity, readers, part), compute))
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def joined(self, by_reader: Sequence[np.ndarray], rows: Sequence[Row]) -> np.ndarray:
        """Return all the features of the rows, given those of each reader."""
        return np.concatenate([*by_reader, read_ngrams(rows, self.settings)], axis=1)

    def read(self, readers: Sequence[PromptModel], train: Sequence[Row], dev: Sequence[Row]) -> list[ReaderFeatures]:
        """Return each reader's features for the training rows, the dev rows and the label words."""
        is_pair = len(self.data.fields) > 1 and not prompting.given_layout(self.options)
        blank = dict.fromkeys(self.data.fields, "")
        words = [] if is_pair else [blank | {self.data.fields[0]: word} for word in _flat(self.texts)]
        readings = []
        for reader, found in zip(readers, self.features(readers, [*train, *dev, *words]), strict=True):
            of_train, of_dev, of_words = np.split(found, [len(train), len(train) + len(dev)])
            names = _by_class(of_words, self.texts) if words else None
            readings.append(ReaderFeatures(reader, of_train, of_dev, names, self._answer_vectors(reader, is_pair)))
        return readings

    def judge(self, readings: list[ReaderFeatures], train: LabelledRows, dev: LabelledRows | None) -> Candidate:
        """Build the probes for these readers' features, and weigh the probes by cross-validation."""
        aligned = [self._aligned(reading, train) for reading in readings]
        labelled = LabelledFeatures(self.joined(aligned, train.rows), self.targets(train))
        checking = dev and LabelledFeatures(
            self.joined([reading.dev for reading in readings], dev.rows), self.targets(dev)
        )
        all_probes, found_words = build_probes(readings, labelled, self.settings, bool(self.data.descriptions))
        made_up = self._made_up(labelled.targets)
        indices = sample_indices(labelled.targets, self.options.seed, _ROWS_TO_WEIGH_ON)
        some = labelled.only(indices)
        folds = stacking.assign_folds(some.targets, list(map(row_text, train.only(indices).rows)), self.options.seed)
        # A row made from a class's words would be predicted from its own copies.
        folds[made_up[indices]] = stacking.NEVER_HELD_OUT
        weights = stacking.weigh(all_probes, some, folds, (~made_up).sum(), checking)
        return Candidate(readings, all_probes, weights, labelled, found_words, made_up)

    def _made_up(self, targets: Targets) -> np.ndarray:
        """Return which rows were made from the words of a class that has no real rows."""
        return np.asarray(targets.matrix[:, ~self._has_rows].any(axis=1))

    def _aligned(self, reading: ReaderFeatures, train: LabelledRows) -> np.ndarray:
        """Return the training features, with the rows that were made from a class's words moved among the real rows.

        A description does not look like the texts that it describes. So its offset from the other classes' words is
        scaled by how well such offsets predict those classes' mean features, and is added to the real rows' mean.
        """
        made_up = self._made_up(targets := self.targets(train))
        if not made_up.any() or made_up.all() or reading.names is None:
            return reading.train
        real = targets.matrix[~made_up][:, self._has_rows]
        means = real.T @ reading.train[~made_up] / real.sum(axis=0)[:, None]
        aligned, described = reading.train.copy(), reading.names[self._has_rows]
        for vector in (vector for pair in reading.vectors(self.settings) for vector in pair):
            offsets = described[:, vector] - described[:, vector].mean(axis=0)
            slope = max((offsets * means[:, vector]).sum(), 0) / ((offsets**2).sum() + 1e-12)
            shift = targets.matrix[made_up] @ reading.names[:, vector] - described[:, vector].mean(axis=0)
            aligned[made_up, vector] = means[:, vector].mean(axis=0) + slope * shift
        return aligned

    def _answer_vectors(self, reader: PromptModel, is_pair: bool) -> np.ndarray | None:
        """Return the `[C, D]` mean output embedding of each class's label words, or None if the reader has no use for
        it.

        For pairs of texts, a class name such as "duplicate" is not a likely answer. So the words are used only if the
        user gave them or the prompt mentions them.
        """
        if not (self.words and features.is_prompted(reader)):
            return None
        offered = self.data.words or all(choices[0] in reader.task.template.text for choices in self.words)
        if is_pair and not offered:
            return None
        return _by_class(features.word_vectors(reader, _flat(self.words)), self.words)

    def _identity(self, readers: Sequence[PromptModel], rows: Sequence[Row]) -> Any:
        prompts = [(reader.task.template.text, reader.task.max_length, reader.precision) for reader in readers]
        return [reader.source.version() for reader in readers], prompts, self.settings, rows


def sample_indices(targets: Targets, seed: int, most: int = ROWS_TO_CHOOSE_ON) -> np.ndarray:
    """Return the sorted indices of about `most` random rows, which include a few rows of every class."""
    order = np.random.default_rng(seed).permutation(len(targets.matrix))
    few = [order[column[order] > 0][:_LEAST_OF_A_CLASS] for column in targets.matrix.T]
    chosen = np.unique(np.concatenate(few))
    return np.union1d(chosen, order[~np.isin(order, chosen)][: max(0, most - len(chosen))])


def _flat(texts: ClassTexts | None) -> list[str]:
    return [text for choices in texts or () for text in choices]


def _by_class(vectors: np.ndarray, texts: ClassTexts | None) -> np.ndarray:
    """Average the vectors of all the texts over each class's texts."""
    ends = np.cumsum([len(choices) for choices in texts or ()])
    return np.stack([part.mean(axis=0) for part in np.split(vectors, ends[:-1])])
