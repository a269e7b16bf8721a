"""What `auto` makes: frozen models' features, side by side, under one linear layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.predictors.base import Predictor, Task
from jaxprompt.predictors.features import read_features
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies.auto.probes import LinearHead


class StackedProbe(Predictor):
    def __init__(
        self, task: Task, readers: Sequence[PromptModel], head: LinearHead, explanation: dict[str, Any]
    ) -> None:
        """A prompted reader comes first."""
        super().__init__(task)
        self.readers, self.explanation, self.placement = list(readers), explanation, readers[0].placement
        self.set_state({CLASS_VECTORS: np.ascontiguousarray(head.weights.T), CLASS_BIASES: head.biases}, None)

    @property
    def members(self) -> Sequence[Predictor]:
        return self.readers

    def prompts_per_row(self) -> int:
        return len(self.readers)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        features = np.concatenate(read_features(self.readers, rows, progress), axis=1)
        return features @ to_host(self.trained_params[CLASS_VECTORS]).T + to_host(self.trained_params[CLASS_BIASES])

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """The first reader's reports, each with every reader's under `members`."""
        each = zip(*(reader.inspect(rows, top_words) for reader in self.readers), strict=True)
        return [reports[0] | {"members": list(reports)} for reports in each]
