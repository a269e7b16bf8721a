"""The rules that combine the predictions of an ensemble's members."""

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
    """Whether to average log-probabilities ("log-linear") or probabilities ("mixture").

    "auto" means "mixture" for the rules "soft" and "input", and "log-linear" for the others.
    """
    top: int = 3
    """How many members "top-k" keeps."""
    temperature: float = 1.0
    """The temperature that divides the log-likelihoods by which the rule "input" weights the members."""
    shared: bool | None = None
    """Whether to tune one model for all the templates. By default a model is shared wherever the method allows it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")
        self.require(
            self.rule == "top-k" or self.top == EnsembleRule.top,
            "top is for the rule 'top-k'. Set rule=top-k, or remove top",
        )
        self.require(
            self.rule == "input" or self.temperature == 1,
            "temperature is for the rule 'input'. Set rule=input, or remove temperature",
        )

    @property
    def slots(self) -> set[str]:
        return {ENSEMBLE_SLOT}

    @property
    def learns(self) -> bool:
        """Whether the rule fits the members' weights on labelled rows."""
        return self.rule not in ("uniform", "vote")

    def settled(self, context: FitContext) -> Self:
        """Return a copy with `form` decided. Raise an error if the rule needs labels and there are none."""
        self.require(
            context.labelled or self.rule in ("uniform", "vote", "input"),
            f"the rule {self.rule!r} needs labelled rows",
        )
        usual: Literal["log-linear", "mixture"] = "mixture" if self.rule in ("soft", "input") else "log-linear"
        return replace(self, form=usual if self.form == "auto" else self.form)

    def choose_weights(
        self, accuracies: np.ndarray | None, logits: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        """Return the members' weights, from their accuracies or their `[K, N, C]` logits, as the rule requires."""
        if self.rule in ("learned", "input"):
            return np.asarray(_learn_weights(logits, labels, form=self.form))
        assert accuracies is not None
        return np.asarray(
            F.top_k_weights(accuracies, self.top) if self.rule == "top-k" else F.accuracy_weights(accuracies)
        )

    def combine(self, logits: np.ndarray, weights: np.ndarray, input_log_probs: np.ndarray | None = None) -> np.ndarray:
        """Combine the `[K, N, C]` logits of K members into `[N, C]` logits."""
        if self.rule == "vote":
            return np.asarray(F.vote_log_probs(logits))
        if input_log_probs is not None:
            weights = np.asarray(F.input_weights(weights, input_log_probs, temperature=self.temperature))
        return np.asarray(FORMS[self.form](logits, weights))
