"""Setting up co-training's two models from a classifier's options."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt import __version__
from jaxprompt.engine.hardware import cache_folder
from jaxprompt.engine.network import Network
from jaxprompt.engine.shortcuts import StateCache
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods import Calibrate, Component, SoftPrompt, fitting
from jaxprompt.methods.composition import compose
from jaxprompt.methods.cotrain import CoTrain, Pseudo, Student, balanced_accuracy, cotrain
from jaxprompt.methods.in_context import even_order
from jaxprompt.methods.label_model import LabelModelStudent
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import LabelledRows, new_memory
from jaxprompt.methods.probability_scorers import ApiScorer, ProbabilityScorer
from jaxprompt.methods.scorer import Scorer
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Answered, Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.tasks import planning
from jaxprompt.tasks.options import Options, copy_options
from jaxprompt.tasks.progress import progress_bar, say, training_progress

_FEWEST_TEXTS = 20
_FEWEST_STEPS = 40


class CoTrained(NamedTuple):
    prompted: Scorer
    small: Scorer
    rounds: list[dict]


def run(
    options: Options, settings: CoTrain, words: planning.Words, pool: Sequence[Row], gold: LabelledRows | None
) -> CoTrained:
    """`gold` rows make an API's one-shot prompts, or join every fit of a model that runs here."""
    if len(pool) < _FEWEST_TEXTS:
        raise JaxpromptError(f"Co-training needs at least {_FEWEST_TEXTS} unlabelled texts, and there are {len(pool)}.")
    fields, classes = tuple(pool[0]), list(words)
    parts = [part for part in compose(options.method) if not isinstance(part, CoTrain)]
    for part in parts:
        part.require(
            gold is not None or not part.keeps_examples, "labelled rows are needed, beside the unlabelled ones"
        )
    new_scorer = partial(planning.new_scorer, fields=fields, classes=classes, words=words, labelled=True)

    small_options = copy_options(
        Options(), options, "precision", "verbose", "devices", "shard", "seed", "template", "batch_size"
    )
    small_options.model, small_options.method = settings.small_model, "finetune"
    small_options.learning_rate = settings.small_rate
    small = _Tuned(
        small_options, planning.new_learner(small_options, fields, classes, None, True), settings, pool, gold
    )
    small_options.train_layers = min(settings.small_layers, small.learner.source.config.depth)

    # Round 0 has only the parts that need no training, unless there are labels to train them on.
    untrained = [part for part in parts if not part.needs_weights]
    hard = options.template and re.sub(r" ?\{soft(:\d+)?\}", "", options.template)
    first = new_scorer(replace(_with_method(options, untrained), template=hard))
    if gold and any(part.keeps_examples for part in untrained):
        fitting.store(first, gold)
    prompted: Student
    if isinstance(first, ProbabilityScorer):
        new_scorer(_with_method(options, parts))  # refuses what needs weights
        settings.require(settings.keep == "small", "a label model cannot be kept. It is in the classifier's prompted_")
        if isinstance(first, ApiScorer) and gold and first.memory is None:
            chosen = even_order(new_memory(gold), options.seed)[: settings.prompts]
            first.one_shot = [Answered(gold.rows[at], first.answers[gold.labels[at]]) for at in chosen]
        with progress_bar(options.verbose, "Scoring", len(pool) * len(first.priors()), "prompt") as bar:
            prompted = labeller = LabelModelStudent(first, pool, bar.update)
        start, known = (
            labeller.untrained,
            hashlib.sha256(labeller.views.tobytes() + first.priors().tobytes()).hexdigest(),
        )
    else:
        assert isinstance(first, Learner)
        trained = [part for part in parts if not isinstance(part, Calibrate)]
        frozen = first.source.config.kind != "masked" or any(part.freezes_backbone for part in trained)
        if frozen and not options.train_layers and not any(part.needs_weights for part in trained):
            trained.append(SoftPrompt(length=20))
        own = _with_method(options, trained)
        learner = planning.new_learner(own, fields, classes, words, True, first)
        prompted = tuned = _Tuned(own, learner, settings, pool, gold)
        learns_first = gold is not None and first.memory is None
        start = partial(tuned.learn, Pseudo([], []), None) if learns_first else partial(tuned.sharing_weights, first)  # type: ignore[assignment]
        known = first.source.version()

    described: list[object] = [
        __version__,
        known,
        small.learner.source.version(),
        small.learner.precision,
        pool,
        gold and gold.rows,
    ]
    described += [
        gold and gold.labels.tolist(),
        asdict(replace(settings, rounds=1, distill=False, keep="small")),
        parts,
    ]
    described += [getattr(options, name) for name in _DECIDING]
    digest = hashlib.sha256(json.dumps([*described, list(words.items())], default=repr).encode()).hexdigest()
    journal = cache_folder() / "cotraining" / f"{digest[:32]}.json"
    return CoTrained(
        *cotrain(settings, (prompted, small), start, classes, options.seed, journal, partial(say, options.verbose))
    )


_DECIDING = (
    "template",
    "max_length",
    "views",
    "recipe",
    "steps",
    "learning_rate",
    "batch_size",
    "train_layers",
    "seed",
)


def _with_method(options: Options, parts: Sequence[Component]) -> Options:
    return replace(copy_options(Options(), options), method=list(parts))


class _Tuned:
    """A language model that starts from its backbone each round."""

    prefers_confidence = False

    def __init__(
        self, options: Options, learner: Learner, settings: CoTrain, pool: Sequence[Row], gold: LabelledRows | None
    ) -> None:
        self.options, self.learner, self.epochs, self.pool = options, learner, settings.epochs, pool
        self.gold, self._states = gold or LabelledRows([], np.zeros(0, int)), StateCache()

    def sharing_weights(self, other: Learner) -> Learner:
        self.learner.placement = planning.choose_placement(self.options, self.learner, self._layers())
        other.placement, other.backbone = self.learner.placement, self.learner.backbone
        return other

    def learn(self, train: Pseudo, check: Pseudo | None) -> Learner:
        def rows(part: Pseudo) -> LabelledRows:
            return LabelledRows([self.pool[at] for at in part.places], np.array(part.labels, int))

        learner = self.sharing_weights(self.learner.untrained_copy(self.learner.task.seed, self.learner.task.views))
        data = LabelledRows(
            [*self.gold.rows, *rows(train).rows], np.concatenate([self.gold.labels, rows(train).labels])
        )
        recipe = planning.choose_recipe(self.options, len(data.rows), learner.source.config.depth)
        if self.options.steps is None and self.options.recipe == "short":
            steps = max(_FEWEST_STEPS, self.epochs * -(-len(data.rows) // recipe.batch_size))
            recipe = replace(recipe, steps=steps, check_every=-(-steps // 5))
        # Demonstrations are the rows that the user labelled. A store that is searched must hold every training row.
        stored = self.gold if self.gold.rows and not learner.task.method.filling("store") else None
        with training_progress(self.options.verbose, recipe.steps) as progress:
            fitting.fit(learner, data, check and rows(check), recipe, progress, balanced_accuracy, stored)
        return learner

    def look(self, model: Learner) -> tuple[np.ndarray, np.ndarray]:
        """Every round reads the same texts, so its frozen layers run once."""
        layers, classes = self._layers(), len(model.task.classes)
        if layers != "all" and not model.preamble:
            model.rewrite = partial(self._states.above, model.source.config.depth - layers)
        with progress_bar(self.options.verbose, "Labelling", len(self.pool), "row") as bar:
            logits, features = np.split(
                model.run(model.examples(self.pool), _logits_and_features, bar.update), [classes], 1
            )
        model.rewrite = None
        return model.corrected(self.pool, model.choose(self.pool), logits), features

    def _layers(self) -> planning.Layers:
        return planning.choose_recipe(self.options, 1, self.learner.source.config.depth).train_layers


def _logits_and_features(network: Network, params: Params, batch: Batch) -> Array:
    hidden = network.hidden(params, batch)
    return jnp.concatenate([network.classify(params, hidden), hidden[:, 0]], axis=1)
