"""The table from a method's name to its class. Users add their own components and strategies with `register`."""

from importlib import import_module
from inspect import get_annotations

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.core.method import Method, check_hooks

BUILT_IN = {
    "cloze": "methods.cloze:Cloze",
    "finetune": "methods.finetune:Finetune",
    "demonstrations": "methods.demonstrations:Demonstrations",
    "supcon": "methods.supcon:SupCon",
    "retrieval": "methods.retrieval:Retrieval",
    "soft-prompt": "methods.soft_prompts:SoftPrompt",
    "prefix": "methods.prefix:Prefix",
    "p-tuning": "methods.soft_prompts:PTuning",
    "warp": "methods.soft_prompts:Warp",
    "dart": "methods.dart:Dart",
    "offsets": "methods.dart:Offsets",
    "calibrate": "methods.calibrate:Calibrate",
    "in-context": "methods.in_context:InContext",
    "ordered": "methods.ordering:Ordered",
    "pero": "methods.pero:Pero",
    "ptr": "methods.ptr:Ptr",
    "knowprompt": "methods.knowprompt:KnowPrompt",
    "virtual-words": "methods.knowprompt:VirtualWords",
    "kpt": "methods.kpt:Kpt",
    "auto": "strategies.auto.strategy:Auto",
    "ensemble": "strategies.ensemble:Ensemble",
    "pet": "strategies.pet:Pet",
    "cotrain": "strategies.cotrain.strategy:CoTrain",
    "lotclass": "strategies.lotclass:LotClass",
    "pada": "strategies.pada:Pada",
    "genpet": "strategies.genpet:GenPet",
    "spans": "predictors.span_tagger:Spans",
}
"""Where each built-in method is defined. Its module is imported when the method is first used."""
REGISTERED: dict[str, type[Method]] = {}
"""The methods that users have registered, by name."""


def register[Kind: type[Method]](kind: Kind) -> Kind:
    """Make a component or a strategy of your own available by its name.

    It can then be named in `method`, used in sweeps, and loaded from a saved folder. docs/new-method.md has examples.

    Args:
        kind: a frozen dataclass that inherits from `Component` or `Strategy`, and has a `name`.

    Returns:
        The same class, so that this works as a decorator.
    """
    if kind.name in BUILT_IN:
        raise JaxpromptError(f"There is a built-in method {kind.name!r} already. Change {kind.__name__}.name.")
    settings = [hint for hint in get_annotations(kind).values() if "ClassVar" not in str(hint)]
    if settings and "__dataclass_fields__" not in vars(kind):
        raise JaxpromptError(f"{kind.__name__} has settings, so it needs @dataclass(frozen=True) below @register.")
    check_hooks(kind)
    REGISTERED[kind.name] = kind
    return kind


def method_names() -> list[str]:
    """Return the names of all the built-in and registered methods."""
    return [*BUILT_IN, *REGISTERED]


def find_method(name: str) -> type[Method]:
    """Return the class of the method with that name."""
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(":")
        return getattr(import_module(f"jaxprompt.{module}"), attribute)
    if name not in REGISTERED:
        raise JaxpromptError(f"Unknown method {name!r}. {suggest(name, method_names())}")
    return REGISTERED[name]
