"""Setting up co-training's two models from a classifier's options."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt import __version__
from jaxprompt.cache import cache_folder
from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Output
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods import Calibrate, SoftPrompt
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows, even_order, new_memory
from jaxprompt.methods.core.prompt_bias import is_imbalanced
from jaxprompt.models import Params, locate
from jaxprompt.options import MACHINE_OPTIONS, Options
from jaxprompt.predictors import placing
from jaxprompt.predictors.api import ApiPredictor
from jaxprompt.predictors.base import Predictor, ProbabilityPredictor
from jaxprompt.predictors.coverage import check_training_rows, require_readable
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say, training_progress
from jaxprompt.prompts.encoding import Answered, Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import fill_soft
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies import training as fitting
from jaxprompt.strategies.cotrain.label_model import LabelModelStudent
from jaxprompt.strategies.cotrain.loop import CoTrain, CoTrained, PseudoLabels, Student, balanced_accuracy, cotrain

_FEWEST_TEXTS = 20
_FEWEST_STEPS = 40


class Texts(NamedTuple):
    words: prompting.Words
    pool: Sequence[Row]
    gold: LabelledRows | None
    """They make an API's one-shot prompts, and join every fit of a model that runs here."""

    def predictor(self, options: Options) -> Predictor:
        return planning.new_predictor(
            options, tuple(self.pool[0]), list(self.words), prompting.given_words(options) and self.words, True
        )


class _Prompted(NamedTuple):
    student: Student
    start: Callable[[], Predictor]
    version: str
    """What changes whenever its model does."""


def run(options: Options, settings: CoTrain, texts: Texts) -> CoTrained:
    if len(texts.pool) < _FEWEST_TEXTS:
        raise JaxpromptError(
            f"Co-training needs at least {_FEWEST_TEXTS} unlabelled texts, and there are {len(texts.pool)}."
        )
    parts = [part for part in compose(options.method) if not isinstance(part, CoTrain)]
    for part in parts:
        part.require(texts.gold is not None or not part.keeps_examples, "some labelled rows are needed too")
    options = replace(options, method=parts)
    small = _Tuned(small_options(options, settings), settings, texts)
    check_training_rows(options.verbose, small.model, texts.pool)
    prompted = (_label_model if options.endpoint or options.probabilities else _local_model)(options, settings, texts)
    journal = _journal(
        options, settings, texts, [prompted.version, small.model.source.version(), small.model.precision]
    )
    students, report = (prompted.student, small), partial(say, options.verbose)
    # A label model starts calibrated, so a text that says nothing gives every class the same logit.
    neutral = np.zeros(len(texts.words)) if options.endpoint or options.probabilities else None

    def imbalanced(model: Predictor, logits: np.ndarray) -> bool:
        return is_imbalanced(model, texts.pool, logits, neutral)

    outcome = cotrain(settings, students, prompted.start, imbalanced, list(texts.words), options.seed, journal, report)
    if outcome.small is None and not isinstance(outcome.prompted, PromptModel):
        raise JaxpromptError(
            "The small model was worse than the prompted one that taught it, so there is nothing to keep. "
            "Give more texts or epochs, or choose another small_model."
        )
    return outcome


def small_options(options: Options, settings: CoTrain) -> Options:
    kept = ("template", "precision", "verbose", "devices", "shard", "seed", "batch_size")
    layers = min(settings.small_layers, locate(settings.small_model).config.depth)
    own = Options(settings.small_model, method="finetune", learning_rate=settings.small_rate, train_layers=layers)
    return replace(own, **{name: getattr(options, name) for name in kept})


def _label_model(options: Options, settings: CoTrain, texts: Texts) -> _Prompted:
    settings.require(settings.keep == "small", "a label model cannot be kept. It is in the classifier's prompted_")
    predictor, gold = texts.predictor(options), texts.gold
    assert isinstance(predictor, ProbabilityPredictor)
    if gold:
        fitting.fit_frozen(predictor, gold)
    if isinstance(predictor, ApiPredictor) and gold and predictor.memory is None:
        chosen = even_order(new_memory(gold), options.seed)[: settings.prompts]
        predictor.one_shot = [Answered(gold.rows[at], predictor.answers[gold.labels[at]]) for at in chosen]
    priors = predictor.priors()
    with progress_bar(options.verbose, "Scoring", len(texts.pool) * len(priors), "prompt") as bar:
        student = LabelModelStudent(predictor, texts.pool, bar.update)
    version = hashlib.sha256(student.views.tobytes() + priors.tobytes()).hexdigest()
    return _Prompted(student, student.untrained, version)


def _local_model(options: Options, settings: CoTrain, texts: Texts) -> _Prompted:
    """Its first turn has only the parts that need no training, unless there are labels to train the others on."""
    hard = fill_soft(template.text) if (template := prompting.given_template(options)) else None
    first = texts.predictor(
        replace(options, method=[part for part in options.method if not part.needs_weights], template=hard)
    )
    assert isinstance(first, PromptModel)
    require_readable(first, texts.pool)
    trained = [part for part in options.method if not isinstance(part, Calibrate)]
    frozen = first.source.config.kind != "masked" or any(part.freezes_backbone for part in trained)
    if frozen and not options.train_layers and not any(part.needs_weights for part in trained):
        trained.append(SoftPrompt(length=20))
    student = _Tuned(replace(options, method=trained), settings, texts)

    def start() -> Predictor:
        if texts.gold and not any(part.keeps_examples for part in first.task.method):
            return student.learn(PseudoLabels([], []), None)
        student.sharing_weights(first)
        if texts.gold:
            fitting.fit_frozen(first, texts.gold)
        return first

    return _Prompted(student, start, first.source.version())


def _journal(options: Options, settings: CoTrain, texts: Texts, versions: list[str]) -> Path:
    """Named after all that decides a turn, which the number of rounds does not."""
    deciding = {name: value for name, value in vars(options).items() if name not in (*MACHINE_OPTIONS, "words")}
    rows = [texts.pool, texts.gold and [texts.gold.rows, texts.gold.labels.tolist()], list(texts.words.items())]
    own = asdict(replace(settings, rounds=1, distill=False, keep="small"))
    digest = hashlib.sha256(json.dumps([__version__, versions, deciding, own, rows], default=repr).encode()).hexdigest()
    return cache_folder() / "cotraining" / f"{digest[:32]}.json"


class _Tuned:
    """A language model that starts from its backbone each round. Its frozen layers read each text just once."""

    def __init__(self, options: Options, settings: CoTrain, texts: Texts) -> None:
        model = texts.predictor(options)
        assert isinstance(model, PromptModel)
        self.options, self.model, self.epochs, self.pool = options, model, settings.epochs, texts.pool
        self.gold, self._states = texts.gold or LabelledRows([], np.zeros(0, int)), StateCache(exact_sizes=False)

    def sharing_weights(self, other: PromptModel) -> PromptModel:
        self.model.placement = placing.choose_placement(self.options, self.model, self._layers())
        other.placement, other.backbone = self.model.placement, self.model.backbone
        return other

    def learn(self, train: PseudoLabels, check: PseudoLabels | None) -> PromptModel:
        def rows(part: PseudoLabels) -> LabelledRows:
            return LabelledRows([self.pool[at] for at in part.places], np.array(part.labels, int))

        model = self.sharing_weights(self.model.untrained_copy(self.model.task.seed, self.model.task.views))
        data = LabelledRows(
            [*self.gold.rows, *rows(train).rows], np.concatenate([self.gold.labels, rows(train).labels])
        )
        recipe = planning.choose_recipe(self.options, len(data.rows), model.source.config.depth)
        if self.options.steps is None and self.options.recipe == "short":
            distinct = len(self.gold.rows) + len(set(train.places))
            steps = max(_FEWEST_STEPS, self.epochs * -(-distinct // recipe.batch_size))
            recipe = replace(recipe, steps=steps, check_every=-(-steps // 5))
        # Demonstrations are the rows that the user labelled. A store that is searched must hold every training row.
        stored = self.gold if self.gold.rows and not model.task.method.filling("store") else None
        if recipe.train_layers != "all" and not model.task.method.filling("context"):
            every = model.examples([*self.gold.rows, *self.pool])
            with progress_bar(self.options.verbose, "Reading", len(every) * len(model.passes), "prompt") as bar:
                frozen = model.source.config.depth - recipe.train_layers
                self._states.above(frozen, model.network, model.params(), every, bar.update)
        with training_progress(self.options.verbose, recipe.steps) as progress:
            checking = check and rows(check)
            fitting.fit(model, data, checking, recipe, progress, balanced_accuracy, stored, self._states)
        return model

    def look(self, model: PromptModel) -> tuple[np.ndarray, np.ndarray]:
        logits, features = np.split(self._read_pool(model, _logits_and_features), [len(model.task.classes)], 1)
        return model.corrected(self.pool, model.choose(self.pool), logits), features

    def features(self, model: PromptModel | None) -> np.ndarray:
        return self._read_pool(model or self.sharing_weights(self.model), _features)

    def _read_pool(self, model: PromptModel, output: Output) -> np.ndarray:
        if (layers := self._layers()) != "all" and not model.preamble:
            model.rewrite = partial(self._states.above, model.source.config.depth - layers)
        with progress_bar(self.options.verbose, "Labelling", len(self.pool), "row") as bar:
            found = model.run(model.examples(self.pool), output, bar.update)
        model.rewrite = None
        return found

    def _layers(self) -> planning.Layers:
        return planning.choose_recipe(self.options, 1, self.model.source.config.depth).train_layers


def _logits_and_features(network: Network, params: Params, batch: Batch) -> Array:
    hidden = network.hidden(params, batch)
    return jnp.concatenate([network.classify(params, hidden, batch), hidden[:, 0]], axis=1)


def _features(network: Network, params: Params, batch: Batch) -> Array:
    return network.hidden(params, batch)[:, 0]
