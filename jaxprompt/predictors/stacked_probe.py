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
from jaxprompt.models import Params
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.predictors.base import Predictor, PureFunction
from jaxprompt.predictors.features import is_prompted, read_features
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import parse_template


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
    ) -> None:
        """Build the probe. `head` has the class vectors and biases. A reader with a prompt, if any, comes first."""
        super().__init__(task)
        self.readers, self.explanation, self.placement = list(readers), explanation, readers[0].placement
        self._model_was_named = model_was_named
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
        return cls(saved.task, readers, saved.trained_params, explanation, named)

    def as_function(self) -> PureFunction:
        def apply(params: Params, features: Array, dropout_key: Array | None = None) -> Array:
            return soft_verbalizer_logits(features, params[CLASS_VECTORS], params[CLASS_BIASES])

        return apply, dict(self.trained_params)

    def with_params(self, params: Params) -> Self:
        return type(self)(self.task, self.readers, params, self.explanation or {}, self._model_was_named)

    def encode(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return np.concatenate(read_features(self.readers, rows, progress), axis=1)

    @property
    def members(self) -> Sequence[Predictor]:
        return self.readers

    def prompts_per_row(self) -> int:
        return len(self.readers)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        features = self.encode(rows, progress)
        return features @ to_host(self.trained_params[CLASS_VECTORS]).T + to_host(self.trained_params[CLASS_BIASES])

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Return the first reader's report on each row, with all the readers' reports under the key `members`."""
        each = zip(*(reader.inspect(rows, top_words) for reader in self.readers), strict=True)
        return [reports[0] | {"members": list(reports)} for reports in each]
