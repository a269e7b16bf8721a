"""From the names and objects that a user lists to one method."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.component import Component, Framing
from jaxprompt.methods.finetune import Finetune

COMPONENTS: dict[str, type[Component]] = {kind.name: kind for kind in (Cloze, Finetune)}


@dataclass(frozen=True)
class Method:
    components: tuple[Component, ...]

    @property
    def framing(self) -> Framing:
        return next(part for part in self.components if isinstance(part, Framing))


def compose(method: str | Component | Sequence[str | Component] | None) -> Method:
    listed = [method] if isinstance(method, str | Component) else method or []
    parts = [_component(item) for item in listed]
    for first, second in combinations(parts, 2):
        if shared := first.slots & second.slots:
            raise JaxpromptError(
                f"The methods {first.name!r} and {second.name!r} cannot be combined: both decide the {min(shared)}."
            )
    if not any(isinstance(part, Framing) for part in parts):
        parts.insert(0, Cloze())
    return Method(tuple(parts))


def _component(item: str | Component) -> Component:
    if isinstance(item, Component):
        return item
    if not isinstance(item, str) or item not in COMPONENTS:
        raise JaxpromptError(f"Unknown method {item!r}. {suggest(item, COMPONENTS)}")
    return COMPONENTS[item]()
