"""The predictor that `auto` fits: one linear layer on the concatenated features of frozen models."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from jax import Array

from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.errors import JaxpromptError
from jaxprompt.functional import soft_verbalizer_logits
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.methods.core.memory import row_text
from jaxprompt.models import Params
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.predictors.base import Outputs, Predictor, PureFunction
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.stacked.features import is_prompted
from jaxprompt.predictors.stacked.reading import FeatureSettings, embeddings, read_ngrams, read_rows, split_row
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import parse_template

CLASS_MEANS = "class_means"
"""The mean embedding of each class, from which novelty is measured. Models from before version 0.7 lack it."""


class StackedProbe(Predictor):
    """A linear layer on the concatenated features of some frozen models, which are called its readers."""

    name = "stacked-probe"

    def __init__(
        self,
        task: Task,
        readers: Sequence[PromptModel],
        head: Params,
        explanation: dict[str, Any],
        model_was_named: bool,
        settings: FeatureSettings,
    ) -> None:
        """Build the probe. `head` has the class vectors and biases. A reader with a prompt, if any, comes first."""
        super().__init__(task)
        self.readers, self.explanation, self.placement = list(readers), explanation, readers[0].placement
        self.settings, self._model_was_named = settings, model_was_named
        self.set_state(head, None)

    @property
    def model_name(self) -> str | None:
        return self.readers[0].model_name if self._model_was_named else None

    def describe(self) -> dict[str, Any]:
        readers = [
            reader.describe()
            | {
                "prompted": is_prompted(reader),
                "sentence_modules": reader.sentence_modules is not None,
                "template": reader.task.template.text,
                "max_length": reader.task.max_length,
            }
            for reader in self.readers
        ]
        return {
            "backbone": readers[0]["backbone"],
            "readers": readers,
            "features": self.settings._asdict(),
            "explanation": self.explanation,
            "model_was_named": self._model_was_named,
        }

    @classmethod
    def restore(cls, saved: SavedModel) -> Self:
        entries, readers = saved.manifest["readers"], []
        for entry in entries:
            method, template = compose("cloze" if entry["prompted"] else "finetune"), parse_template(entry["template"])
            task = Task(method, template, saved.task.classes, None, int(entry["max_length"]), saved.task.seed)
            reader = saved.on_backbone(partial(PromptModel, task=task), entry["backbone"], only=len(entries) == 1)
            reader.sentence_modules = read_sentence_modules(reader.source) if entry["sentence_modules"] else None
            readers.append(reader)
        for source in saved.moved:
            if source not in [reader.source for reader in readers]:
                raise JaxpromptError(f"{source.name} is none of the backbones that {saved.folder} was trained from.")
        explanation, named = dict(saved.manifest["explanation"]), saved.manifest["model_was_named"]
        return cls(
            saved.task, readers, saved.trained_params, explanation, named, FeatureSettings(**saved.manifest["features"])
        )

    def as_function(self) -> PureFunction:
        def apply(params: Params, features: Array, dropout_key: Array | None = None) -> Array:
            return soft_verbalizer_logits(features, params[CLASS_VECTORS], params[CLASS_BIASES])

        return apply, {name: self.trained_params[name] for name in (CLASS_VECTORS, CLASS_BIASES)}

    def with_params(self, params: Params) -> Self:
        params = self.trained_params | params
        return type(self)(self.task, self.readers, params, self.explanation or {}, self._model_was_named, self.settings)

    def encode(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return np.concatenate(
            [*read_rows(self.readers, rows, self.settings, progress), read_ngrams(rows, self.settings)], axis=1
        )

    @property
    def members(self) -> Sequence[Predictor]:
        return self.readers

    def prompts_per_row(self) -> int:
        return len(self.readers)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return self.outputs(rows, progress).logits

    def outputs(self, rows: Sequence[Row], progress: Progress) -> Outputs:
        features, params = self.encode(rows, progress), {name: to_host(a) for name, a in self.trained_params.items()}
        found, novelty = embeddings(self.readers, features, self.settings), None
        if (means := params.get(CLASS_MEANS)) is not None:
            nearest = ((means**2).sum(axis=1) - 2 * found @ means.T).min(axis=1)
            novelty = np.clip((nearest + (found**2).sum(axis=1)) / 2, 0, 1)
        return Outputs(features @ params[CLASS_VECTORS].T + params[CLASS_BIASES], None, found, novelty)

    @property
    def most_tokens(self) -> int:
        return super().most_tokens * self.settings.windows

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        if self.settings.windows == 1:
            return super().truncates(rows)
        # A token has at least one byte, so most rows need not be tokenised to know that they fit.
        return [
            2 * len(row_text(row).encode(errors="replace")) > self.most_tokens
            and any(split_row(reader, row, self.settings)[1].is_cut for reader in self.readers)
            for row in rows
        ]

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Return the first reader's report on each row, with all the readers' reports under the key `members`."""
        each = zip(*(self._inspect(reader, rows, top_words) for reader in self.readers), strict=True)
        return [reports[0] | {"members": list(reports)} for reports in each]

    def _inspect(self, reader: PromptModel, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Return one reader's report on the first window of each row, with the number of `windows`."""
        if self.settings.windows == 1:
            return reader.inspect(rows, top_words)
        split = [split_row(reader, row, self.settings) for row in rows]
        firsts = [{**row, field: parts.windows[0]} for row, (field, parts) in zip(rows, split, strict=True)]
        reports = reader.inspect(firsts, top_words)
        for report, row, (field, parts) in zip(reports, rows, split, strict=True):
            report["windows"] = len(parts.windows)
            if parts.is_cut:
                rest = row[field][sum(map(len, parts.windows)) :]
                report["truncated"][field] = {"tokens": len(reader.tokenizer.encode([rest])[0]), "text": rest}
        return reports
