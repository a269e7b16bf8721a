"""The base class of strategies. docs/new-method.md shows how to write one."""

from dataclasses import dataclass
from typing import ClassVar

from jaxprompt.methods.core.method import STRATEGY_SLOT, Method
from jaxprompt.options import MASKED_MODEL, Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData


@dataclass(frozen=True)
class Strategy(Method):
    """A whole training algorithm. Its dataclass fields are its settings, and `fit` is the only method it must have.

    An estimator's `fit` and a sweep's trial both read the data and then call a strategy.
    """

    takes_dev: ClassVar[bool] = True
    """Whether the strategy accepts dev rows. If it does not, a sweep uses them only to compare trials."""
    takes_weights: ClassVar[bool] = False
    """Whether the strategy honours `LabelledRows.weights`.

    If it does not, `class_weight` and `sample_weight` are errors.
    """
    training_fields: ClassVar[tuple[str, ...]] = ()
    """The extra columns that each labelled row must have for training. Prediction does not need them."""
    writes_prompts: ClassVar[bool] = False
    """Whether the strategy makes its own prompts. If so, a sweep does not give it a preset's template."""
    unused_options: ClassVar[tuple[str, ...]] = ()
    """The options that do not apply to the strategy.

    A sweep leaves them out, so that the strategy can be compared with methods that use them.
    """

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT}

    @property
    def several_labels(self) -> bool | None:
        """Whether a row may have several labels. None lets the data decide."""
        return False

    def takes_unlabelled(self, options: Options, labelled: bool) -> bool:
        """Return whether the strategy can use unlabelled texts. `labelled` says whether the fit has labelled rows."""
        return True

    def backbones(self, options: Options) -> list[str]:
        """Return the names of the pretrained models to use. A sweep reruns a trial if one of them has changed."""
        return [str(options.model or MASKED_MODEL)]

    def fit(self, data: TrainingData, runtime: Runtime) -> Predictor:
        """Train a predictor.

        Args:
            data: the classes, the labelled rows, the dev rows and the unlabelled texts.
            runtime: the user's options, and the place for checkpoints.

        Returns:
            The predictor that the estimator predicts with and saves.
        """
        raise NotImplementedError
