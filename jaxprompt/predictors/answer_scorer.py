"""A generative model that scores candidate answers which name classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprompt.engine.prediction import Progress
from jaxprompt.engine.trees import answer_log_probs
from jaxprompt.methods.core.memory import row_text
from jaxprompt.models import Source
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.predictors.text_generator import TextGenerator
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import parse_template


class AnswerScorer(TextGenerator):
    """The base class of predictors that score given answers to each input.

    Subclasses build the whole input text themselves, so the task's template only names the fields.
    """

    def __init__(self, source: Source, task: Task) -> None:
        super().__init__(source, replace(task, words=None), [parse_template("{text}")])
        self.task, self.names = task, [words[0] for words in task.words or ()]

    def describe(self) -> dict[str, Any]:
        return PromptModel.describe(self)

    @classmethod
    def restore(cls, saved: SavedModel) -> Predictor:
        return saved.on_backbone(lambda source: cls(source, saved.task))

    @property
    def fields(self) -> tuple[str, ...]:
        return self.task.template.fields

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        return super().truncates([{"text": row_text(row)} for row in rows])

    def answer_scores(
        self, inputs: Sequence[str], answers: Sequence[Sequence[tuple[int, ...]]], progress: Progress
    ) -> list[np.ndarray]:
        """Return, for each input, the summed token log-probability of each of its answers."""
        longest = max((len(answer) for candidates in answers for answer in candidates), default=1)
        prompts = self.template_encoders[0].openings([{"text": text} for text in inputs], longest)
        return answer_log_probs(self.network, self.prediction_params(), prompts, answers, progress)
