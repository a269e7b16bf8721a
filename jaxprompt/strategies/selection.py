"""Choosing the strategy that the options ask for. This is the only module that knows the default method."""

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.options import Options
from jaxprompt.strategies.auto.strategy import Auto, tuning_options
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.ensemble import Ensemble, is_ensemble
from jaxprompt.strategies.tuning import Tuning


def choose_strategy(options: Options, labelled: bool, several_labels: bool = False) -> Strategy:
    """Return the strategy that `options.method` names, or else the default.

    The default is `auto` if there are labelled rows and the options ask for no tuning. A named model is tuned, unless
    rows have `several_labels` or there are descriptions, which only `auto` can learn from.
    """
    if options.descriptions is not None:
        if (auto := (method := compose(options.method or Auto())).find(Auto)) is None:
            names = [part.name for part in method.parts]
            raise JaxpromptError(f"Only the method 'auto' takes descriptions, and the method here is {listing(names)}.")
        return auto
    if labelled and not (options.method or tuning_options(options)) and (several_labels or not options.model):
        return Auto()
    method = compose(options.method)
    if (algorithm := method.algorithm) is None:
        return method.find(Ensemble) or (Ensemble() if is_ensemble(options) else Tuning())
    if not isinstance(algorithm, Strategy):
        kind = "a generator (--kind generator)" if algorithm.writes else "a tagger (--kind ner)"
        raise JaxpromptError(f"The method {algorithm.name!r} is for {kind}.")
    return algorithm


def require_data(strategy: Strategy, options: Options, labelled: bool, unlabelled: bool) -> None:
    """Raise an error if the strategy needs labelled rows or unlabelled texts that were not given."""
    if strategy.needs_labels and not labelled and options.descriptions is None:
        raise JaxpromptError(
            f"The method {strategy.name!r} needs labelled rows. With none, give descriptions of the classes, "
            "or use 'retrieval', 'cotrain' or 'pet'."
        )
    if strategy.needs_unlabelled and not unlabelled:
        raise JaxpromptError(
            f"The method {strategy.name!r} needs unlabelled texts. Fit it with --unlabeled (in Python, unlabeled=)."
        )
