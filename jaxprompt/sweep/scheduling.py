"""Decides which host runs each trial, and which trials run side by side on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from jaxprompt.engine import hardware
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.batch_plan import plan_layout
from jaxprompt.engine.training.footprint import USABLE_MEMORY, Footprint, footprint
from jaxprompt.errors import JaxpromptError
from jaxprompt.strategies.training import JobGroup, plan_job
from jaxprompt.sweep.specs import Spec

_SAMPLE_STEPS = 24
_SAMPLE_ROWS = 64
# A rough cost for trials that cannot be measured: 30 passes of 32 tokens per row through a base-size model.
# It affects only how the work is divided and ordered.
_PASSES, _COST_OF_A_ROW = 30, 32 * 12 * 768**2


@dataclass(eq=False)
class TrialGroup:
    """Trials that share one compiled training step."""

    specs: dict[str, Spec]
    """The trials by id. Finished trials are included, so that a resumed sweep uses the same array shapes."""
    footprint: Footprint | None
    """The estimated memory use, or None for strategies that train several models."""
    cost: float
    """The estimated cost of one trial, in arbitrary units."""
    sharded: bool
    """Whether each trial is sharded across all of a host's devices."""
    pending: list[str] = field(default_factory=list)
    """The ids of the trials that this host has yet to run."""
    together: int = 1
    """The number of trials to train side by side on one device."""
    training: JobGroup | None = None
    """The trials' training jobs, in the order of `specs`, if each trial is the training of one model."""

    def batches(self) -> list["TrialBatch"]:
        return [
            TrialBatch(self, self.pending[at : at + self.together]) for at in range(0, len(self.pending), self.together)
        ]

    def release(self) -> None:
        if self.training:
            self.training.release()


class TrialBatch(NamedTuple):
    """Trials of one group that run side by side."""

    group: TrialGroup
    trials: list[str]


class Schedule(NamedTuple):
    groups: list[TrialGroup]
    refused: dict[str, JaxpromptError]
    """The error of each trial whose prompts cannot be built, by trial id."""


def schedule(
    specs: Mapping[str, Spec], done: set[str], devices: int, together: int | None, hosts: int, host: int
) -> Schedule:
    """Group the trials, and mark those that `host` should run.

    Each host gets a consecutive range of the unfinished trials, of about equal cost. Every host computes the same
    division, so the hosts need not communicate.
    """
    members: dict[str, dict[str, Spec]] = {}
    for trial, spec in specs.items():
        members.setdefault(spec.group, {})[trial] = spec
    groups: list[TrialGroup] = []
    refused: dict[str, JaxpromptError] = {}
    for group_specs in members.values():
        try:
            groups.append(_measure(group_specs, devices))
        except JaxpromptError as error:
            refused |= dict.fromkeys(group_specs, error)

    total, passed = sum(group.cost * len(group.specs.keys() - done) for group in groups), 0.0
    for group in groups:
        for trial in group.specs:
            if trial not in done:
                if int((passed + group.cost / 2) / total * hosts) == host:
                    group.pending.append(trial)
                passed += group.cost
    share = sum(group.cost * len(group.pending) for group in groups) / devices
    for group in groups:
        if group.footprint and group.pending and not group.sharded and group.training and group.training.trains_weights:
            # A batch that cost more than a device's share of the work would leave the others idle.
            most = together or min(group.footprint.room(), max(1, round(share / group.cost)))
            # If the user set `together`, finished trials are counted too, so that a resumed trial is bit-identical.
            count = len(group.specs if together else group.pending)
            group.together = -(-count // -(-count // most))
    return Schedule(groups, refused)


def _measure(specs: dict[str, Spec], devices: int) -> TrialGroup:
    """Estimate a group's memory and cost from the first steps of its first trial."""
    spec, training = next(iter(specs.values())), None
    if spec.model is None:
        rows = spec.test.size + _PASSES * (
            len(spec.data.unlabelled) + (len(spec.data.train.rows) if spec.data.train else 0)
        )
        return TrialGroup(specs, None, rows * _COST_OF_A_ROW, bool(spec.options.shard) and devices > 1)
    model, network = spec.model, replace(spec.model.network, placement=Placement())
    if spec.job is None:
        size, trained = footprint(network, 0, 0), 0
    else:
        recipe, model = spec.job.recipe, model.untrained_copy(model.task.seed, model.task.views)
        sampled = plan_job(
            replace(spec.job, model=model, recipe=replace(recipe, steps=min(recipe.steps, _SAMPLE_STEPS)))
        )
        layout = plan_layout(network, [sampled.plan], recipe, model.label_tokens)
        size = footprint(network, recipe.train_layers, len(sampled.objective.stages), layout)
        trained = (
            recipe.steps * recipe.optimizer.accumulation * sum(shape.rows * shape.length for shape in layout.shapes)
        )
        training = JobGroup([member.job for member in specs.values() if member.job])
    sample = model.examples([item.fields for item in islice(spec.test, _SAMPLE_ROWS)])
    per_row = sum(len(prompt.ids) for example in sample for prompt in example) / len(sample)
    scored = per_row * spec.test.size * model.draws()
    limit, shard = hardware.device_bytes(), spec.options.shard
    sharded = limit is not None and size.total() > USABLE_MEMORY * limit if shard is None else shard
    cost = (3 * trained + scored) * network.config.depth * network.config.width**2
    return TrialGroup(specs, size, cost, sharded and devices > 1, training=training)
