"""Fact probing (Petroni et al. 2019; Jiang et al. 2020): a frozen model ranks its vocabulary as a fact's object."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp

from jaxprompt.data.schema.facts import read_prompts
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.heads import vocabulary_logits
from jaxprompt.models import Source
from jaxprompt.predictors.base import Predictor, require_finite
from jaxprompt.predictors.ensemble_rules import EnsembleRule
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import TemplateEncoder
from jaxprompt.prompts.template import Marker, parse_template

_PROMPTS_AT_ONCE = 1024
_RIVALS = 64  # how many wrong words are kept for each fact when the templates' weights are fitted


class FactRanker(PromptModel):
    """A masked language model that predicts the object of a subject and a relation, by ensembling templates."""

    name = "fact-ranker"

    def __init__(self, source: Source, task: Task, prompts: Mapping[str, Sequence[str]]) -> None:
        """Build the ranker. `prompts` maps each relation to its templates."""
        if source.config.kind != "masked":
            raise JaxpromptError(f"Facts are probed in a masked language model, and {source.name} is generative.")
        super().__init__(source, task)
        self.prompts = {relation: list(templates) for relation, templates in prompts.items()}
        self.settings = task.method.get(EnsembleRule)

    @classmethod
    def restore(cls, saved: SavedModel) -> Predictor:
        return saved.on_backbone(
            lambda source: cls(source, saved.task, read_prompts(saved.manifest["options"]["template"]))
        )

    @cached_property
    def candidates(self) -> dict[str, int]:
        """A mapping from each single-token word of the vocabulary to its column in the scores."""
        return {word: at for at, word in enumerate(self.tokenizer.whole_words.values())}

    @cached_property
    def _openers(self) -> tuple[list[int], list[int]]:
        """The columns of the candidates that are a different token at the start of a text, and those tokens' ids."""
        spellings = self.tokenizer.encode([word[0].upper() + word[1:] for word in self.candidates])
        other = {
            at: ids[0] for at, ids in enumerate(spellings) if len(ids) == 1 and ids[0] not in self.tokenizer.whole_words
        }
        return list(other), list(other.values())

    def column(self, word: str) -> int | None:
        """Return the word's column in the scores, or None if the word is not a single-token candidate."""
        (ids,) = self.tokenizer.encode([f" {word.strip()}"])
        return self.candidates.get(self.tokenizer.whole_words.get(ids[0], "")) if len(ids) == 1 else None

    def weights(self, relation: str) -> np.ndarray:
        """Return the weights of a relation's templates, which are uniform until `weigh` has fitted them."""
        count = len(self.prompts[relation])
        return to_host(self.trained_params.get(self._name(relation), np.full(count, 1 / count, np.float32)))

    def ranked(self, relation: str, subjects: Sequence[str], progress: Progress) -> Iterator[np.ndarray]:
        """Yield the candidates' log-probabilities for each subject. Templates with zero weight are not run."""
        used = np.flatnonzero(weights := self.weights(relation))
        for scores in self._scores([self.prompts[relation][at] for at in used], subjects, progress):
            yield from log_softmax(self.settings.combine(scores, weights[used]), axis=1)

    def weigh(self, relation: str, subjects: Sequence[str], objects: Sequence[int], progress: Progress) -> None:
        """Fit the weights of a relation's templates.

        `objects` has the column of each subject's correct object. To save memory, only the scores of the correct object
        and of its likeliest rivals are kept. For a mixture, one more column holds the total of all other words.
        """
        right, narrowed, left = [], [], np.array(objects)
        for scores in self._scores(self.prompts[relation], subjects, progress):
            gold, left = left[: scores.shape[1]], left[scores.shape[1] :]
            right.append(scores.argmax(axis=2) == gold)
            appeal = scores.mean(axis=0)
            appeal[np.arange(len(gold)), gold] = np.inf
            columns = np.argsort(-appeal, axis=1)[None, :, : min(1 + _RIVALS, appeal.shape[1] - 1)]
            kept = np.take_along_axis(scores, columns, axis=2)
            np.put_along_axis(scores, columns, -np.inf, axis=2)
            rest = [logsumexp(scores, axis=2, keepdims=True)] * (self.settings.form == "mixture")
            narrowed.append(np.concatenate([kept, *rest], axis=2))
        accuracies, logits = np.concatenate(right, axis=1).mean(axis=1), np.concatenate(narrowed, axis=1)
        weights = self.settings.choose_weights(accuracies, logits, np.zeros(len(subjects), int))
        self.set_state(self.trained_params | {self._name(relation): weights.astype(np.float32)}, None)

    def _name(self, relation: str) -> str:
        return f"probe.weights.{list(self.prompts).index(relation)}"

    def _scores(self, templates: Sequence[str], subjects: Sequence[str], progress: Progress) -> Iterator[np.ndarray]:
        """Yield `[templates, subjects, candidates]` log-probabilities, for one chunk of subjects at a time."""
        template_encoders = [
            TemplateEncoder(parse_template(text), self.tokenizer, self.task.max_length) for text in templates
        ]
        ids, size = list(self.tokenizer.whole_words), max(1, _PROMPTS_AT_ONCE // len(template_encoders))
        for start in range(0, len(subjects), size):
            rows = [{"subject": subject} for subject in subjects[start : start + size]]
            examples = [
                example for template_encoder in template_encoders for example in template_encoder.examples(rows, [[1]])
            ]
            every = self.run(examples, vocabulary_logits).reshape(len(template_encoders), len(rows), -1)
            require_finite(every)
            logits, (columns, openers) = every[..., ids], self._openers
            for candidate_logits, whole, template_encoder in zip(logits, every, template_encoders, strict=True):
                if template_encoder.template.pieces[0] is Marker.MASK:
                    candidate_logits[:, columns] = np.logaddexp(candidate_logits[:, columns], whole[:, openers])
            yield log_softmax(logits, axis=2)
            progress(len(rows))
