"""Turning the names and objects that a user lists in `method` into one checked combination."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.core.component import Component, Framing
from jaxprompt.methods.core.method import STRATEGY_SLOT, FitContext, Method, setting_types
from jaxprompt.methods.core.registry import find_method, method_names

_DEFAULT_FRAMING = "cloze"


@dataclass(frozen=True)
class Composition:
    """Methods that can be used together. Iterating over it gives the components, and leaves out any strategy."""

    parts: tuple[Method, ...]

    @cached_property
    def components(self) -> tuple[Component, ...]:
        return tuple(part for part in self.parts if isinstance(part, Component))

    def __iter__(self) -> Iterator[Component]:
        return iter(self.components)

    @property
    def framing(self) -> Framing:
        """The component that decides how a row is shown to the model."""
        return self.get(Framing)

    @property
    def algorithm(self) -> Method | None:
        """The part that replaces plain training with an algorithm of its own, such as PET, if there is one."""
        return next((part for part in self.parts if STRATEGY_SLOT in part.slots), None)

    def find[Wanted](self, kind: type[Wanted]) -> Wanted | None:
        """Return the part that is an instance of `kind`, if there is one."""
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def get[Wanted](self, kind: type[Wanted]) -> Wanted:
        """Return the part that is an instance of `kind`, which must exist."""
        return next(part for part in self.parts if isinstance(part, kind))

    def filling(self, slot: str) -> Component | None:
        """Return the component that fills `slot`, if there is one."""
        return next((part for part in self if slot in part.slots), None)

    def only_components(self) -> "Composition":
        """Return a composition of the components alone, without any strategy."""
        return Composition(self.components)

    def settled(self, context: FitContext) -> "Composition":
        """Return the components, each with the defaults that depend on the data filled in."""
        for part in self:
            part.require(
                context.has_words or not part.needs_words,
                "each class needs a label word. Give words with the `words` option",
            )
        return Composition(tuple(part.settled(context) for part in self))


def compose(method: str | Method | Sequence[str | Method] | None) -> Composition:
    """Parse the `method` option, and check that its parts can be combined. Their order makes no difference."""
    listed = list(method) if isinstance(method, Sequence) and not isinstance(method, str) else [method] * bool(method)
    parts = [_parsed(item) for item in listed]
    if not any(isinstance(part, Framing) for part in parts):
        parts.append(_parsed(_DEFAULT_FRAMING))
    for first, second in combinations(parts, 2):
        refusal = f"The methods {first.name!r} and {second.name!r} cannot be combined"
        alone = next((part for part in (first, second) if part.stands_alone), None)
        if alone and _DEFAULT_FRAMING not in (first.name, second.name):
            raise JaxpromptError(f"{refusal}: {alone.name!r} can only be used by itself.")
        if shared := first.slots & second.slots:
            raise JaxpromptError(f"{refusal}: both decide the {min(shared)}.")
        for framing, other in ((first, second), (second, first)):
            if isinstance(framing, Framing) and other.needs_mask and not framing.uses_mask:
                raise JaxpromptError(f"{refusal}: {other.name!r} needs a mask, and {framing.name!r} has none.")
    return Composition(tuple(sorted(parts, key=lambda part: part.name)))


def _parsed(item: object) -> Method:
    """Return the method for one item of `method`, such as `"supcon:temperature=0.1,summed=true"` or `SupCon()`."""
    if isinstance(item, Method):
        return item
    if isinstance(item, type):
        raise JaxpromptError(f"A method is an object, not a class. Write {item.__name__}().")
    name, _, text = str(item).partition(":")
    if all(part in method_names() for part in name.split("+")) and "+" in name:
        raise JaxpromptError(f"To combine methods, list them: {json.dumps(name.split('+'))}.")
    known, settings = setting_types(find_method(name)), {}
    for pair in filter(None, re.split(r",(?=[\w-]+=|$)", text)):
        key, _, value = pair.partition("=")
        if (key := key.replace("-", "_")) not in known:
            raise JaxpromptError(
                f"The method {name!r} has no setting {key!r}. {suggest(key, known) if known else ''}".strip()
            )
        settings[key] = value
        if known[key] is not str:
            with suppress(ValueError):
                settings[key] = json.loads(value.lower())
    return find_method(name)(**settings)
