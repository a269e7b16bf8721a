"""Which host runs each trial, and which trials run side by side."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxprompt.engine import hardware
from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.batch_plan import BatchPlan, Layout, plan_batches, plan_layout
from jaxprompt.engine.training.footprint import USABLE_MEMORY, Footprint, footprint
from jaxprompt.engine.training.objective import Objective
from jaxprompt.errors import JaxpromptError
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.strategies import training as fitting
from jaxprompt.sweep.specs import Spec

_SAMPLE_STEPS = 24
_SAMPLE_ROWS = 64


class Lesson(NamedTuple):
    """What the trials of one course share."""

    model: PromptModel
    objective: Objective
    plan: BatchPlan


def draw_lesson(spec: Spec, most_steps: int | None = None) -> Lesson:
    assert spec.train and spec.recipe
    model = spec.model.untrained_copy(spec.model.task.seed, spec.model.task.views)
    objective, dev = fitting.choose_objective(model, spec.train, spec.dev)
    recipe = replace(spec.recipe, steps=min(spec.recipe.steps, most_steps or spec.recipe.steps))
    return Lesson(model, objective, plan_batches(objective, recipe, model.task.seed, dev))


@dataclass(eq=False)
class TrialGroup:
    """Trials that share one compiled training step."""

    specs: dict[str, Spec]
    """By id. They include those that have finished, so that a resumed sweep computes in the same shapes."""
    footprint: Footprint
    cost: float
    """Of one trial, in arbitrary units."""
    sharded: bool
    """Each trial takes all of a host's devices."""
    pending: list[str] = field(default_factory=list)
    """Those that this host has yet to run."""
    together: int = 1
    _drawn: tuple[dict[str, Lesson], Layout] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def lessons(self, network: Network) -> tuple[dict[str, Lesson], Layout]:
        """By course, and the layout that holds them all. They are drawn when the first batch needs them."""
        with self._lock:
            if self._drawn is None:
                plans = {spec.plan: spec for spec in self.specs.values()}
                lessons = {plan: draw_lesson(spec) for plan, spec in plans.items()}
                self._drawn = lessons, _layout(network, next(iter(plans.values())), list(lessons.values()))
            return self._drawn

    def jobs(self) -> list["Job"]:
        return [Job(self, self.pending[at : at + self.together]) for at in range(0, len(self.pending), self.together)]

    def release(self) -> None:
        self._drawn = None


class Job(NamedTuple):
    family: TrialGroup
    trials: list[str]


class Schedule(NamedTuple):
    families: list[TrialGroup]
    refused: dict[str, JaxpromptError]
    """By id, the trials whose prompts cannot be built."""


def schedule(
    specs: Mapping[str, Spec], done: set[str], devices: int, together: int | None, hosts: int, host: int
) -> Schedule:
    """Hosts take consecutive runs of the unfinished trials, of about equal cost. Each works this out alone."""
    members: dict[str, dict[str, Spec]] = {}
    for trial, spec in specs.items():
        members.setdefault(spec.family, {})[trial] = spec
    families: list[TrialGroup] = []
    refused: dict[str, JaxpromptError] = {}
    for own in members.values():
        try:
            families.append(_measure(own, devices))
        except JaxpromptError as error:
            refused |= dict.fromkeys(own, error)

    total, passed = sum(family.cost * len(family.specs.keys() - done) for family in families), 0.0
    for family in families:
        for trial in family.specs:
            if trial not in done:
                if int((passed + family.cost / 2) / total * hosts) == host:
                    family.pending.append(trial)
                passed += family.cost
    share = sum(family.cost * len(family.pending) for family in families) / devices
    for family in families:
        if family.pending and not family.sharded and next(iter(family.specs.values())).recipe:
            # A batch that cost more than a device's share of the work would leave the others idle.
            most = together or min(family.footprint.room(), max(1, round(share / family.cost)))
            # A number that the user gave does not follow what is left, so that a resumed trial is bit-identical.
            count = len(family.specs if together else family.pending)
            family.together = -(-count // -(-count // most))
    return Schedule(families, refused)


def _measure(specs: dict[str, Spec], devices: int) -> TrialGroup:
    """Estimate from the first steps of the first trial."""
    spec = next(iter(specs.values()))
    model, network = spec.model, replace(spec.model.network, placement=Placement())
    if spec.recipe is None:
        size, trained = footprint(network, 0, 0), 0
    else:
        lesson = draw_lesson(spec, _SAMPLE_STEPS)
        model, layout = lesson.model, _layout(network, spec, [lesson])
        size = footprint(network, spec.recipe.train_layers, len(lesson.objective.stages), layout)
        trained = spec.recipe.steps * sum(shape.rows * shape.length for shape in layout.shapes)
    sample = model.examples(spec.test.rows[:_SAMPLE_ROWS])
    per_row = sum(len(prompt.ids) for example in sample for prompt in example) / len(sample)
    scored = per_row * len(spec.test.rows) * model.draws()
    limit, shard = hardware.device_bytes(), spec.options.shard
    sharded = limit is not None and size.total() > USABLE_MEMORY * limit if shard is None else shard
    cost = (3 * trained + scored) * network.config.depth * network.config.width**2
    return TrialGroup(specs, size, cost, sharded and devices > 1)


def _layout(network: Network, spec: Spec, lessons: list[Lesson]) -> Layout:
    assert spec.recipe
    return plan_layout(network, [lesson.plan for lesson in lessons], spec.recipe, spec.model.label_tokens)
