"""The base class of everything that can be listed in `method`: a name, and settings that are checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from inspect import get_annotations
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.source_code import code_objects

STRATEGY_SLOT, ENSEMBLE_SLOT = "training algorithm", "way to combine prompts"
_type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


class FitContext(NamedTuple):
    """The facts about a fit that a method may choose its defaults by."""

    labelled: bool
    """Whether the fit has labelled rows."""
    has_words: bool
    """Whether the classes have label words."""
    tunes_all_layers: bool
    """Whether every layer of the backbone is trained."""


@dataclass(frozen=True)
class Method:
    """A component or a strategy. Its dataclass fields are its settings, which are checked against their annotations."""

    name: ClassVar[str]
    """The name by which users list the method."""
    needs_mask: ClassVar[bool] = False
    """Whether the template must have a `{mask}`."""
    needs_labels: ClassVar[bool] = True
    """Whether the method must be fitted on labelled rows."""
    needs_unlabelled: ClassVar[bool] = False
    """Whether the method must be fitted on unlabelled texts."""
    stands_alone: ClassVar[bool] = False
    """Whether the method can only be used by itself."""
    writes: ClassVar[bool] = False
    """Whether `PromptGenerator` can use the method."""

    def __post_init__(self) -> None:
        check_hooks(type(self))
        for name, kind in setting_types(type(self)).items():
            default = getattr(type(self), name, None)
            object.__setattr__(self, name, _checked(self.name, name, getattr(self, name), kind, default))

    @property
    def slots(self) -> set[str]:
        """The names of the things that the method decides. Two methods can be combined unless they share a slot."""
        raise NotImplementedError

    def require(self, holds: bool, rule: str) -> None:
        """Unless `holds` is true, raise an error that names this method and states `rule`."""
        if not holds:
            raise JaxpromptError(f"In the method {self.name!r}, {rule}.")


def check_hooks(kind: type) -> None:
    """Raise an error if a user's class seems to misspell a hook, since that code would never run.

    A name counts as misspelt if it is close to a hook's name and nothing in the class uses it.
    """
    if kind.__module__.startswith("jaxprompt."):
        return
    members = {
        name: value
        for base in kind.__mro__
        if not base.__module__.startswith(("jaxprompt.", "builtins"))
        for name, value in vars(base).items()
    }
    inherited = {name for base in kind.__mro__ if base.__module__.startswith("jaxprompt.") for name in vars(base)}
    hooks = sorted(name for name in inherited if not name.startswith("_"))
    used = {name for value in members.values() for code in code_objects(value) for name in code.co_names}
    for name in members.keys() - inherited - used - get_annotations(kind).keys():
        nearest = get_close_matches(name, [hook for hook in hooks if hook not in members], n=1, cutoff=0.7)
        if nearest and not name.startswith("_"):
            raise JaxpromptError(
                f"{kind.__name__}.{name} is not a hook, and nothing uses it. Did you mean {nearest[0]!r}?"
            )


def setting_types(kind: type) -> dict[str, Any]:
    """Return the type of each setting of a method's class, by name."""
    hints = _type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _checked(method: str, setting: str, value: Any, annotation: Any, default: Any) -> Any:
    """Return `value` as a plain Python value of its annotated type, or raise an error if it is invalid.

    An int must be at least 1 and a float at least 0, unless `default` is lower.
    """
    annotation = getattr(annotation, "__value__", annotation)  # a `type` alias
    kinds = [annotation] if get_origin(annotation) in (None, Literal) else get_args(annotation)
    least: dict[type, float] = {int: 1, float: 0}
    if isinstance(default, int | float):
        least = {kind: min(minimum, default if default >= 0 else -math.inf) for kind, minimum in least.items()}
    for kind in kinds:
        if get_origin(kind) is Literal:
            if value in get_args(kind):
                return value
        elif kind in (int, float):
            number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
            if number and abs(value) < math.inf and value >= least[kind]:
                return kind(value)
        elif isinstance(value, kind):
            return value
    names = {int: f"a whole number from {least[int]:g} up", float: f"a number from {least[float]:g} up"}
    names |= {bool: "true or false", str: "a name"}
    expected = listing(get_args(kinds[0])) if get_origin(kinds[0]) is Literal else names.get(kinds[0], kinds[0])
    raise JaxpromptError(f"In the method {method!r}, {setting} cannot be {value!r}. It takes {expected}.")
