"""The co-training strategy, which sets up its two models from the options."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprompt import __version__
from jaxprompt.cache import cache_folder
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.calibrate import Calibrate
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import CLASS_BIASES
from jaxprompt.methods.core.memory import even_order, new_memory
from jaxprompt.methods.core.prompt_bias import is_imbalanced, offsets_for_shares
from jaxprompt.methods.soft_prompts import SoftPrompt
from jaxprompt.models import locate
from jaxprompt.options import MACHINE_OPTIONS, Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.coverage import check_training_rows, require_readable
from jaxprompt.predictors.prompt_model import local_models
from jaxprompt.progress import progress_bar, say
from jaxprompt.prompts.encoding import Answered
from jaxprompt.prompts.template import fill_soft
from jaxprompt.strategies import prompting, training
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.cotrain.label_model import LabelModelStudent
from jaxprompt.strategies.cotrain.loop import CoTrained, PseudoLabels, Student, cotrain
from jaxprompt.strategies.cotrain.settings import CoTrainSettings
from jaxprompt.strategies.cotrain.students import Texts, TunedStudent
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData

_FEWEST_TEXTS = 20


class _Prompted(NamedTuple):
    """The prompted side of co-training: its trainer, and a function that returns its first model."""

    student: Student
    start: Callable[[], Predictor]
    version: str
    """A string that changes whenever the prompted model changes."""


@dataclass(frozen=True)
class CoTrain(CoTrainSettings, Strategy):
    """Train a small model with no prompt from a prompted model and unlabelled texts. See docs/cotraining.md."""

    takes_dev = False

    def backbones(self, options: Options) -> list[str]:
        return [*super().backbones(options), self.small_model]

    def fit(self, data: TrainingData, runtime: Runtime) -> Predictor:
        options = runtime.options
        self.require(data.dev is None, "dev rows are not used, because it makes its own from the unlabelled texts")
        self.require(
            len(prompting.member_options(options)) == 1, "only one template is allowed. Only 'pet' takes several"
        )
        if data.words is None:
            raise JaxpromptError("Co-training needs words. Give each class a label word with --words (or words=).")
        prompted, small, rounds, _ = _run(runtime, self, Texts(data.words, data.unlabelled, data.train))
        prompted.options = replace(options, method=list(prompted.task.method))
        runtime.attributes.update(prompted_=prompted, rounds_=rounds)
        if small is None:
            return prompted
        runtime.attributes["small_"], small.options = small, _small_options(options, self)
        return small if self.keep == "small" else prompted


def _run(runtime: Runtime, settings: CoTrain, texts: Texts) -> CoTrained:
    """Set up the two models, and run co-training."""
    options = runtime.options
    if len(texts.pool) < _FEWEST_TEXTS:
        raise JaxpromptError(
            f"Co-training needs at least {_FEWEST_TEXTS} unlabelled texts, and there are {len(texts.pool)}."
        )
    parts = list(compose(options.method))
    for part in parts:
        part.require(texts.gold is not None or not part.keeps_examples, "some labelled rows are needed too")
    options = replace(options, method=parts)
    small = TunedStudent(runtime.using(_small_options(options, settings)), settings, texts)
    check_training_rows(options.verbose, small.model, texts.pool)
    has_no_weights = bool(options.endpoint or options.probabilities)
    prompted = (
        _label_model(options, settings, texts)
        if has_no_weights
        else _local_model(runtime.using(options), settings, texts)
    )
    journal = _journal(
        options, settings, texts, [prompted.version, small.model.source.version(), small.model.precision]
    )
    students, report = (prompted.student, small), partial(say, options.verbose)
    # A label model starts calibrated, so a content-free text gives every class the same logit.
    neutral = np.zeros(len(texts.words)) if has_no_weights else None

    def imbalanced(model: Predictor, logits: np.ndarray) -> bool:
        return is_imbalanced(model, texts.pool, logits, neutral)

    outcome = cotrain(settings, students, prompted.start, imbalanced, list(texts.words), options.seed, journal, report)
    if outcome.small is None and has_no_weights:
        raise JaxpromptError(
            "The small model was worse than the prompted one that taught it, so there is nothing to keep. "
            "Give more texts or epochs, or choose another small_model."
        )
    if outcome.shares is not None:
        model = outcome.small
        biases = model.trained_params[CLASS_BIASES] + offsets_for_shares(small.look(model)[0], np.array(outcome.shares))
        model.set_state(model.trained_params | {CLASS_BIASES: biases}, None)
    return outcome


def _small_options(options: Options, settings: CoTrain) -> Options:
    kept = ("template", "precision", "verbose", "devices", "shard", "seed", "batch_size", "gradient_accumulation")
    layers = min(settings.small_layers, locate(settings.small_model).config.depth)
    small_options = Options(
        settings.small_model, method="finetune", learning_rate=settings.small_rate, train_layers=layers
    )
    return replace(small_options, **{name: getattr(options, name) for name in kept})


def _label_model(options: Options, settings: CoTrain, texts: Texts) -> _Prompted:
    """Set up a label model as the prompted side, for an API or for saved probabilities."""
    settings.require(
        settings.keep == "small",
        "a label model cannot be kept, because it cannot be saved. Use keep=small, and find it in `prompted_`",
    )
    predictor: Any = texts.predictor(options)
    gold = texts.gold
    if gold:
        training.fit_frozen(predictor, gold)
    if options.endpoint and gold and predictor.memory is None:
        chosen = even_order(new_memory(gold), options.seed)[: settings.prompts]
        predictor.one_shot = [Answered(gold.rows[at], predictor.answers[gold.labels[at]]) for at in chosen]
    priors = predictor.priors()
    with progress_bar(options.verbose, "Scoring", len(texts.pool) * len(priors), "prompt") as bar:
        student = LabelModelStudent(predictor, texts.pool, bar.update)
    version = hashlib.sha256(student.views.tobytes() + priors.tobytes()).hexdigest()
    return _Prompted(student, student.untrained, version)


def _local_model(runtime: Runtime, settings: CoTrain, texts: Texts) -> _Prompted:
    """Set up a local language model as the prompted side.

    Its first turn uses only the components that need no training, unless there are labelled rows to train the others.
    """
    options = runtime.options
    hard = fill_soft(template.text) if (template := prompting.given_template(options)) else None
    untrained = [part for part in options.method if not part.needs_weights]
    (first,) = local_models(texts.predictor(replace(options, method=untrained, template=hard)))
    require_readable(first, texts.pool)
    trained = [part for part in options.method if part.name != Calibrate.name]
    frozen = first.source.config.kind != "masked" or any(part.freezes_backbone for part in trained)
    if frozen and not options.train_layers and not any(part.needs_weights for part in trained):
        trained.append(SoftPrompt(length=20))
    student = TunedStudent(runtime.with_options(method=trained), settings, texts)

    def start() -> Predictor:
        if texts.gold and not any(part.keeps_examples for part in first.task.method):
            return student.learn(PseudoLabels([], []), None)
        student.sharing_weights(first)
        if texts.gold:
            training.fit_frozen(first, texts.gold)
        return first

    return _Prompted(student, start, first.source.version())


def _journal(options: Options, settings: CoTrain, texts: Texts, versions: list[str]) -> Path:
    """Return the path of the file that saves the turns.

    The name is a hash of everything that affects a turn. The number of rounds does not, so it is left out.
    """
    deciding = {name: value for name, value in vars(options).items() if name not in (*MACHINE_OPTIONS, "words")}
    rows = [texts.pool, texts.gold and [texts.gold.rows, texts.gold.labels.tolist()], list(texts.words.items())]
    turn_settings = asdict(replace(settings, rounds=1, distill=False, keep="small"))
    digest = hashlib.sha256(
        json.dumps([__version__, versions, deciding, turn_settings, rows], default=repr).encode()
    ).hexdigest()
    return cache_folder() / "cotraining" / f"{digest[:32]}.json"
