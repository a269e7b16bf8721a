"""From the names and objects that a user lists to one method."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import get_annotations
from itertools import combinations
from typing import TypeVar

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.calibrate import Calibrate
from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.core.component import Component, FitContext, Framing, check_hooks, setting_types
from jaxprompt.methods.dart import Dart, Offsets
from jaxprompt.methods.demonstrations import Demonstrations
from jaxprompt.methods.finetune import Finetune
from jaxprompt.methods.in_context import InContext
from jaxprompt.methods.knowprompt import KnowPrompt, VirtualWords
from jaxprompt.methods.kpt import Kpt
from jaxprompt.methods.ordering import Ordered
from jaxprompt.methods.pero import Pero
from jaxprompt.methods.prefix import Prefix
from jaxprompt.methods.ptr import Ptr
from jaxprompt.methods.retrieval import Retrieval
from jaxprompt.methods.soft_prompts import PTuning, SoftPrompt, Warp
from jaxprompt.methods.supcon import SupCon
from jaxprompt.predictors.ensemble_rules import Ensemble
from jaxprompt.strategies.auto.settings import Auto
from jaxprompt.strategies.cotrain.loop import CoTrain
from jaxprompt.strategies.genpet import GenPet
from jaxprompt.strategies.lotclass import LotClass
from jaxprompt.strategies.pet import Pet
from jaxprompt.strategies.procedures import Pada, Spans

COMPONENTS: dict[str, type[Component]] = {
    kind.name: kind
    for kind in (
        Auto,
        Cloze,
        Finetune,
        Demonstrations,
        SupCon,
        Retrieval,
        SoftPrompt,
        Prefix,
        PTuning,
        Warp,
        Dart,
        Calibrate,
        InContext,
        CoTrain,
        Offsets,
        Ensemble,
        Pet,
        GenPet,
        Ordered,
        Pero,
        Ptr,
        KnowPrompt,
        VirtualWords,
        Kpt,
        LotClass,
        Pada,
        Spans,
    )
}


Kind = TypeVar("Kind", bound=type[Component])
_BUILT_IN = frozenset(COMPONENTS)


def register(kind: Kind) -> Kind:
    """A class decorator, which lets a component of your own be named in a string, and loaded from a folder."""
    if kind.name in _BUILT_IN:
        raise JaxpromptError(f"There is a method called {kind.name!r} already. Give {kind.__name__} another name.")
    settings = [own for own in get_annotations(kind).values() if "ClassVar" not in str(own)]
    if settings and "__dataclass_fields__" not in vars(kind):
        raise JaxpromptError(f"{kind.__name__} has settings, so it needs @dataclass(frozen=True) below @register.")
    check_hooks(kind)
    COMPONENTS[kind.name] = kind
    return kind


@dataclass(frozen=True)
class Composition:
    components: tuple[Component, ...]

    def __iter__(self) -> Iterator[Component]:
        return iter(self.components)

    @property
    def framing(self) -> Framing:
        return next(part for part in self if isinstance(part, Framing))

    def filling(self, slot: str) -> Component | None:
        return next((part for part in self if slot in part.slots), None)

    def without(self, *slots: str) -> "Composition":
        return Composition(tuple(part for part in self if part.slots.isdisjoint(slots)))

    def settled(self, context: FitContext) -> "Composition":
        for part in self:
            part.require(context.has_words or not part.needs_words, "each class needs a label word. Give words")
        return Composition(tuple(part.settled(context) for part in self))


def compose(method: str | Component | Sequence[str | Component] | None) -> Composition:
    """The order in which components are listed makes no difference."""
    listed = list(method) if isinstance(method, Sequence) and not isinstance(method, str) else [method or "cloze"]
    parts = [_component(item) for item in listed]
    if not any(isinstance(part, Framing) for part in parts):
        parts.append(Cloze())
    for first, second in combinations(parts, 2):
        refusal = f"The methods {first.name!r} and {second.name!r} cannot be combined"
        alone = next((part for part in (first, second) if part.stands_alone), None)
        if alone and Cloze() not in (first, second):
            raise JaxpromptError(f"{refusal}: {alone.name!r} makes all of its own choices.")
        if shared := first.slots & second.slots:
            raise JaxpromptError(f"{refusal}: both decide the {min(shared)}.")
        for framing, other in ((first, second), (second, first)):
            if isinstance(framing, Framing) and other.needs_mask and not framing.uses_mask:
                raise JaxpromptError(f"{refusal}: {other.name!r} needs a mask, and {framing.name!r} has none.")
    return Composition(tuple(sorted(parts, key=lambda part: part.name)))


def _component(item: object) -> Component:
    """A name may carry settings, as in `supcon:temperature=0.1,summed=true`."""
    if isinstance(item, Component):
        return item
    if isinstance(item, type):
        raise JaxpromptError(f"A method is an object, not a class. Write {item.__name__}().")
    name, _, text = str(item).partition(":")
    if all(part in COMPONENTS for part in name.split("+")) and "+" in name:
        raise JaxpromptError(f"To combine methods, list them: {json.dumps(name.split('+'))}.")
    if name not in COMPONENTS:
        raise JaxpromptError(f"Unknown method {name!r}. {suggest(name, COMPONENTS)}")
    known, settings = setting_types(COMPONENTS[name]), {}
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
    return COMPONENTS[name](**settings)
