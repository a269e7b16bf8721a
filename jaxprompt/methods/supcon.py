"""Contrastive prompt learning (Jian, Gao and Vosoughi 2022): two views of each example, pulled together by class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt.engine.network import Network
from jaxprompt.engine.training.objective import Labelled, Objective, Stage, Term, Visit
from jaxprompt.engine.training.recipe import Decay
from jaxprompt.functional import supcon_features, supcon_loss
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.models import Params
from jaxprompt.prompts.augmentation import augment
from jaxprompt.prompts.encoding import Answered, Example, Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import Template, parse_template

PROJECTION, PROJECTION_BIAS = "supcon.weight", "supcon.bias"
# In these templates, A stands for a row's first text and B for its second text.
_SINGLE_VIEWS: tuple[str, ...] = (
    "{A} This is {mask}.",
    "{A} In a word: {mask}.",
    "{A} That seems {mask}!",
    "{A} Verdict: {mask}.",
    "It is {mask}. {A}",
    "[ {mask} ] {A}",
)
_PAIR_VIEWS: tuple[str, ...] = (
    "{A|drop_punctuation}. {mask}, I would say {B|lower_first}",
    "{A|drop_punctuation}. {mask}, so {B|lower_first}",
    "{A|drop_punctuation}? {mask}! {B}",
    "{A} Does that mean {B|lower_first|drop_punctuation}? {mask}.",
    "{B|drop_punctuation}? {mask}, since {A|lower_first}",
)


@dataclass(frozen=True)
class SupCon(Component):
    """Adds a supervised contrastive loss on the hidden state at the mask, over two views of each example."""

    name = "supcon"
    needs_mask = needs_masked_model = only_trains = uses_views = True

    temperature: float = 0.07
    """The temperature of the contrastive loss."""
    augment: Literal["templates", "sr", "ri", "rs", "rd", "eda"] = "templates"
    """How the second view is made.

    "templates" uses another template and other demonstrations. The others edit the words: by synonym replacement
    ("sr"), random insertion ("ri"), swap ("rs") or deletion ("rd"), or all four ("eda").
    """
    edit_rate: float = 0.1
    """The fraction of the words that an edit changes."""
    supervised: bool = True
    """Whether examples of the same class are positives. False gives SimCLR's loss, which pairs only the two views."""
    summed: bool = False
    """Whether to take one optimizer step on the sum of the two losses, instead of one step on each."""
    rate_factor: float = 1.0
    """The contrastive step's learning rate, as a multiple of the cloze step's."""
    decay: Decay = "cosine"
    """The schedule by which the contrastive step's learning rate decays."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")
        self.require(self.edit_rate <= 1, "edit_rate must be at most 1")

    @property
    def slots(self) -> set[str]:
        return {"second loss"}

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        width = model.source.config.width
        return {PROJECTION: random.normal(0, 0.02, (width, width)), PROJECTION_BIAS: np.zeros(width)}

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        term = Term(Contrast(self.temperature), partial(self.draw_views, model, data), "supcon")
        if self.summed:
            return objective.plus(term)
        return replace(objective, stages=(Stage((term,), self.rate_factor, self.decay), *objective.stages))

    def finish(self, trained_params: Params) -> Params:
        return {name: array for name, array in trained_params.items() if name not in (PROJECTION, PROJECTION_BIAS)}

    def draw_views(self, model: ModelLike, data: LabelledRows, visits: Sequence[Visit]) -> Labelled:
        """Return two prompts for each visited example. The first is the prompt that the cloze loss uses."""
        chosen = [visit.example for visit in visits]
        rows, randoms = [data.rows[at] for at in chosen], model.visit_randoms(visits, stream=1)
        shown = model.demonstrations(rows, model.visit_randoms(visits))
        first = model.template_encoder.examples(rows, [[1] * model.task.template.masks], shown)
        if self.augment == "templates":
            second = self._other_templates(model, rows, randoms)
        else:
            edited = [
                [item._replace(row=self._edit(item.row, random)) for item in items]
                for items, random in zip(shown, randoms, strict=False)
            ]
            second = model.template_encoder.examples(
                list(map(self._edit, rows, randoms)), [[1] * model.task.template.masks], edited
            )
        views = [
            tuple(prompt._replace(output_positions=prompt.output_positions[:1]) for prompt in one + two)
            for one, two in zip(first, second, strict=True)
        ]
        return Labelled(views, data.labels[chosen] if self.supervised else np.array(chosen))

    def _other_templates(self, model: ModelLike, rows: list[Row], randoms: Sequence[Generator]) -> list[Example]:
        """Return each row's second view, under a randomly chosen template and with new demonstrations."""
        pool = model.task.views or generic_views(model.task.template.fields)
        choices = [random.integers(len(pool)) for random in randoms]
        shown = model.demonstrations(rows, randoms)
        examples: dict[int, Example] = {}
        for number, template in enumerate(pool):
            indices = [at for at, choice in enumerate(choices) if choice == number]
            view_shown = [[_for_masks(item, template.masks) for item in shown[at]] for at in indices if shown]
            made = model.encoder_for(template).examples(
                [rows[at] for at in indices], [[1] * template.masks], view_shown
            )
            examples.update(zip(indices, made, strict=True))
        return [examples[at] for at in range(len(rows))]

    def _edit(self, row: Row, random: Generator) -> Row:
        return {field: augment(text, self.augment, self.edit_rate, random) for field, text in row.items()}


@dataclass(frozen=True)
class Contrast:
    """The contrastive loss, on a batch from `SupCon.draw_views`."""

    temperature: float

    def __call__(self, network: Network, params: Params, batch: Batch, labels: Array, key: Array) -> Array:
        hidden = network.hidden(params, batch, key)
        features = supcon_features(hidden.reshape(-1, hidden.shape[-1]), params[PROJECTION], params[PROJECTION_BIAS])
        real = jnp.repeat(jnp.asarray(batch.indices) >= 0, 2)
        return supcon_loss(features, jnp.repeat(labels, 2), temperature=self.temperature, where=real)


def _for_masks(item: Answered, masks: int) -> Answered:
    """Return the demonstration with one answer for each of a view's masks, which may be more or fewer than usual."""
    return item if len(item.answers) == masks else item._replace(answers=[item.answers[0]] * masks)


def generic_views(fields: Sequence[str]) -> list[Template]:
    """Return the built-in templates for second views, which are used when the user gives no `views`."""
    if len(fields) == 2:
        names, pool = {"A": fields[0], "B": fields[1]}, _PAIR_VIEWS
    else:
        names, pool = {"A": "} {".join(fields)}, _SINGLE_VIEWS
    return [parse_template(re.sub(r"(?<=\{)[AB]", lambda match: names[match[0]], view)) for view in pool]
