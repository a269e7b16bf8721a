"""Reading whole rows: the frozen models' features for every window of a text, and its character n-grams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked import features, text_parts
from jaxprompt.predictors.stacked.text_parts import Parts
from jaxprompt.prompts.encoding import Row


class FeatureSettings(NamedTuple):
    """The settings, besides the choice of frozen models, that decide which features a row has."""

    windows: int = 1
    """The most windows that a long text is read in. With 1, the text is truncated."""
    edges: bool = False
    """Whether each model also gives features for the opening and for the ending of the text."""
    ngrams: int = 0
    """The number of hashed character n-gram features, which come after those of all the models."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the parts of a text that each model gives features for, in order."""
        return ("whole", "opening", "ending") if self.edges else ("whole",)


def read_rows(
    readers: Sequence[PromptModel], rows: Sequence[Row], settings: FeatureSettings, progress: Progress = no_progress
) -> list[np.ndarray]:
    """Return each reader's `[N, parts * D]` features. Those of a whole text are the mean over its windows."""
    if settings.windows == 1:
        return features.read_features(readers, rows, progress)
    return [_read_in_parts(reader, rows, settings, progress) for reader in readers]


def read_ngrams(rows: Sequence[Row], settings: FeatureSettings) -> np.ndarray:
    """Return the `[N, settings.ngrams]` character n-gram features."""
    if not settings.ngrams:
        return np.zeros((len(rows), 0), np.float32)
    return np.stack([text_parts.ngram_features(row, settings.ngrams) for row in rows])


def embeddings(readers: Sequence[PromptModel], found: np.ndarray, settings: FeatureSettings) -> np.ndarray:
    """Return the columns of the concatenated features `found` by which texts are compared, at about unit length.

    These are the sentence encoders' embeddings. If there is no encoder, they are the prompted model's mean state.
    """
    start, chosen = 0, []
    for reader in readers:
        first, second = features.vector_widths(reader)
        if not features.is_prompted(reader):
            chosen.append(found[:, start : start + first])
        start += (first + second) * len(settings.parts)
    return np.concatenate(chosen or [found[:, first : first + second]], axis=1) / np.float32(max(len(chosen), 1) ** 0.5)


def split_row(reader: PromptModel, row: Row, settings: FeatureSettings) -> tuple[str, Parts]:
    """Return the name of the row's longest field, and the parts of that field. Other fields go with every part."""
    room = reader.template_encoder.room(max(map(sum, reader.passes)))
    return text_parts.split_row(row, reader.tokenizer.backend, room, settings.windows, settings.edges)


def _read_in_parts(
    reader: PromptModel, rows: Sequence[Row], settings: FeatureSettings, progress: Progress
) -> np.ndarray:
    pieces: list[Row] = []
    groups: list[int] = []
    for row in rows:
        field, (windows, opening, ending, _) = split_row(reader, row, settings)
        for texts in [windows, [opening], [ending]][: len(settings.parts)]:
            groups.append(len(pieces))
            pieces += [{**row, field: text} for text in texts]
    done = 0

    def in_rows(count: int) -> None:
        nonlocal done
        before, done = done, done + count
        progress(done * len(rows) // len(pieces) - before * len(rows) // len(pieces))

    (found,) = features.read_features([reader], pieces, in_rows)
    if len(pieces) > len(groups):
        found = np.add.reduceat(found, groups) / np.diff([*groups, len(pieces)]).astype(np.float32)[:, None]
    return found.reshape(len(rows), -1)
