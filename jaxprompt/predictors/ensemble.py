"""An ensemble of prompts that acts as one predictor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import Memory
from jaxprompt.models import Params
from jaxprompt.predictors.base import PREDICTORS, Outputs, Predictor
from jaxprompt.predictors.ensemble_rules import EnsembleRule
from jaxprompt.predictors.prompt_model import PromptModel, local_models
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Member
from jaxprompt.prompts.encoding import Row

_WEIGHTS, _SCORES = "ensemble.weights", "ensemble.scores"


class EnsemblePredictor(Predictor):
    """A predictor that combines the predictions of one member for each prompt.

    Its trained parameters and stored examples include those of all members, so it is saved and edited like any other
    predictor.
    """

    name = "ensemble"

    def __init__(self, model: Predictor, settings: EnsembleRule, prompts: Sequence[Member]) -> None:
        """Build a member from `model` for each prompt. Members that do not share a model get consecutive seeds."""
        task, shared = replace(model.task, method=model.task.method.only_components()), bool(settings.shared)
        shared_words = tuple(words for _, words in prompts) if shared else ()
        self.settings, self._members = settings, []
        for at, (template, words) in enumerate(prompts):
            seed = (task.seed + at * (not shared)) % 2**32
            member_task = replace(task, template=template, words=words, seed=seed, member=at, shared_words=shared_words)
            self._members.append(model.for_task(member_task))
        for prompt_model in self.models[1:] if shared else ():
            prompt_model.lead = self.models[0]
        if settings.rule == "input":
            can_judge = self.models and self.models[0].source.config.kind != "encoder-decoder"
            settings.require(bool(can_judge), "the rule 'input' needs a masked or a causal model on this machine")
        super().__init__(replace(task, method=compose([*task.method, settings])))
        self.placement = model.placement

    @property
    def members(self) -> Sequence[Predictor]:
        return self._members

    @property
    def models(self) -> list[PromptModel]:
        """The members if their weights are on this machine, and otherwise an empty list."""
        return local_models(self)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(field for member in self.members for field in member.fields))

    @property
    def weights(self) -> np.ndarray:
        """The weight of each member. The weights are uniform unless they have been fitted."""
        return to_host(self.trained_params.get(_WEIGHTS, np.full(len(self.members), 1 / len(self.members))))

    def describe(self) -> dict[str, Any]:
        prompts = [{"template": member.task.template.text, "words": member.task.words} for member in self.members]
        return self.members[0].describe() | {"members": prompts, "member_predictor": self.members[0].name}

    @classmethod
    def restore(cls, saved: SavedModel) -> Self:
        model = PREDICTORS[saved.manifest["member_predictor"]].restore(saved)
        return cls(
            model, saved.task.method.get(EnsembleRule), list(map(Member.from_manifest, saved.manifest["members"]))
        )

    def outputs(self, rows: Sequence[Row], progress: Progress) -> Outputs:
        return Outputs(self.combined(rows, each := self.member_logits(rows, progress)), each)

    def describe_members(self) -> list[dict[str, Any]]:
        """Return each member's `template`, `words`, `weight` and `score`."""
        scores = to_host(self.trained_params.get(_SCORES, np.full(len(self.members), np.nan)))
        return [
            {
                "template": member.task.template.text,
                "words": member.task.words and dict(zip(self.task.classes, map(list, member.task.words), strict=True)),
                "weight": float(weight),
                "score": None if np.isnan(score) else float(score),
            }
            for member, weight, score in zip(self.members, self.weights, scores, strict=True)
        ]

    def set_state(self, trained_params: Params, memory: Memory | None) -> None:
        super().set_state(trained_params, memory)
        trained = {name: array for name, array in trained_params.items() if name not in (_WEIGHTS, _SCORES)}
        for at, member in enumerate(self.members):
            if self.settings.shared:
                member.set_state(trained, memory)
            else:
                member.set_state(_part(trained, at), memory and replace(memory, arrays=_part(memory.arrays, at)))

    def gather(self, weights: np.ndarray | None = None, scores: np.ndarray | None = None) -> None:
        """Copy the members' trained parameters and stored examples into the ensemble, with their weights and scores.

        If the members share a model, the state is taken from the first member.
        """
        lead = self.members[0]
        trained_params, memory = lead.trained_params, lead.memory
        if not self.settings.shared:
            trained_params = _joined([member.trained_params for member in self.members])
            memory = memory and replace(memory, arrays=_joined([model.remembered().arrays for model in self.members]))
        ensemble_params = {
            name: np.float32(array) for name, array in ((_WEIGHTS, weights), (_SCORES, scores)) if array is not None
        }
        self.set_state(trained_params | ensemble_params, memory)

    def arrays_for(self, rows: Sequence[Row]) -> Params:
        return _joined([member.arrays_for(rows) for member in self.members])

    def prompts_per_row(self) -> int:
        return sum(member.prompts_per_row() for member in self.members)

    def member_logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        """Return the `[members, N, C]` logits of the members.

        Members that share a model run in the same batches, unless each has a causal prompt prefix to cache.
        """
        models = self.models
        if not self.settings.shared or (self.preamble and models[0].source.config.kind == "causal"):
            return np.stack([member.logits(rows, progress) for member in self.members])
        lead, repeated = models[0], list(rows) * self.draws()
        chosen = lead.choose(rows, draws=self.draws())
        examples = [
            one
            for model in models
            for one in model.template_encoder.examples(repeated, model.passes, model.present(chosen))
        ]
        scores = np.split(lead.run(examples, Network.adjusted_logits, progress), len(models))
        return np.stack([model.concluded(rows, chosen, part) for model, part in zip(models, scores, strict=True)])

    def combined(self, rows: Sequence[Row], logits: np.ndarray) -> np.ndarray:
        """Return the ensemble's `[N, C]` logits, given the `[members, N, C]` logits of its members."""
        by_input = self.settings.rule == "input"
        likelihoods = np.stack([model.input_log_probs(rows) for model in self.models]) if by_input else None
        return self.settings.combine(logits, self.weights, likelihoods)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return self.combined(rows, self.member_logits(rows, progress))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Return the first member's report on each row, with all the members' reports under the key `members`."""
        each = [member.inspect(rows, top_words) for member in self.members]
        for reports, weight, logits in zip(each, self.weights.tolist(), self.member_logits(rows), strict=True):
            for report, shares in zip(reports, softmax(logits, axis=1).tolist(), strict=True):
                report |= {"weight": weight, "probabilities": dict(zip(self.task.classes, shares, strict=True))}
        keys = "prompt", "tokens", "truncated", "top_words"
        return [
            {key: reports[0][key] for key in keys} | {"members": list(reports)} for reports in zip(*each, strict=True)
        ]


def _joined(each: Sequence[Params]) -> Params:
    """Merge the members' arrays into one dictionary, with each name prefixed by its member's index."""
    return {f"member.{at}/{name}": array for at, params in enumerate(each) for name, array in params.items()}


def _part(joined: Params, at: int) -> Params:
    """Return the arrays of member `at` from a dictionary that `_joined` made."""
    return {name.partition("/")[2]: array for name, array in joined.items() if name.startswith(f"member.{at}/")}
