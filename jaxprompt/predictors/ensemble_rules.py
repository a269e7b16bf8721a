"""The rules by which several prompts' predictions become one."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import jax
import numpy as np

from jaxprompt import functional as F
from jaxprompt.functional.ensembling import FORMS
from jaxprompt.methods.core.method import ENSEMBLE_SLOT, FitContext, Method

_learn_weights = jax.jit(F.learn_weights, static_argnames="form")


@dataclass(frozen=True)
class EnsembleRule(Method):
    """The settings that say how an ensemble weighs and combines its members."""

    name = "ensemble"
    needs_mask = True
    needs_labels = False

    rule: Literal["uniform", "top-k", "accuracy", "learned", "soft", "input", "vote"] = "uniform"
    form: Literal["auto", "log-linear", "mixture"] = "auto"
    """Average log-probabilities, or probabilities. "auto" is the mixture for the rules "soft" and "input"."""
    top: int = 3
    """How many members "top-k" keeps."""
    temperature: float = 1.0
    """Divides the log-likelihoods by which "input" weighs the members."""
    shared: bool | None = None
    """Tune one model for all the templates. By default, wherever the method allows it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")
        self.require(self.rule == "top-k" or self.top == EnsembleRule.top, "top is for the rule 'top-k'")
        self.require(self.rule == "input" or self.temperature == 1, "temperature is for the rule 'input'")

    @property
    def slots(self) -> set[str]:
        return {ENSEMBLE_SLOT}

    @property
    def learns(self) -> bool:
        """Whether its weights follow from labelled rows."""
        return self.rule not in ("uniform", "vote")

    def settled(self, context: FitContext) -> Self:
        self.require(
            context.labelled or self.rule in ("uniform", "vote", "input"),
            f"the rule {self.rule!r} needs labelled rows",
        )
        usual: Literal["log-linear", "mixture"] = "mixture" if self.rule in ("soft", "input") else "log-linear"
        return replace(self, form=usual if self.form == "auto" else self.form)

    def choose_weights(
        self, accuracies: np.ndarray | None, logits: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        """From whichever the rule needs: the members' accuracies, or their `[K, N, C]` logits."""
        if self.rule in ("learned", "input"):
            return np.asarray(_learn_weights(logits, labels, form=self.form))
        assert accuracies is not None
        return np.asarray(
            F.top_k_weights(accuracies, self.top) if self.rule == "top-k" else F.accuracy_weights(accuracies)
        )

    def combine(self, logits: np.ndarray, weights: np.ndarray, input_log_probs: np.ndarray | None = None) -> np.ndarray:
        """`[K, N, C]` to `[N, C]`."""
        if self.rule == "vote":
            return np.asarray(F.vote_log_probs(logits))
        if input_log_probs is not None:
            weights = np.asarray(F.input_weights(weights, input_log_probs, temperature=self.temperature))
        return np.asarray(FORMS[self.form](logits, weights))
