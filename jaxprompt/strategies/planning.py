"""Building predictors and training recipes from the options. Mistakes are reported before any weights load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxprompt.data.labels import Label
from jaxprompt.engine.training.optimizer import Optimizer
from jaxprompt.engine.training.recipe import RECIPES, Layers, Recipe
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.method import FitContext
from jaxprompt.models import Source, locate
from jaxprompt.options import MASKED_MODEL, MOST_STEPS, TRAINING_OPTIONS, Options, check_count, check_trainable
from jaxprompt.predictors.api import ApiPredictor
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.endpoint import Endpoint
from jaxprompt.predictors.prompt_model import PromptModel, local_models
from jaxprompt.predictors.saved import MANIFEST
from jaxprompt.predictors.saved_probabilities import SavedProbabilities
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.strategies.prompting import (
    Words,
    given_template,
    given_views,
)

_DEFAULT_MAX_LENGTH = 512
_API_MAX_LENGTH = 2048
_ADAMW_DECAY = 0.01


def new_predictor(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: Words | None, labelled: bool
) -> Predictor:
    """Return an untrained predictor of the kind that the options name: a local model, an API or saved probabilities."""
    if options.endpoint is None and not options.probabilities:
        return new_model(options, fields, classes, words, labelled)
    method, kind = compose(options.method), "behind an API" if options.endpoint else "that is only saved probabilities"
    for part in method:
        if part.needs_weights or (part.keeps_examples and not options.endpoint):
            raise JaxpromptError(f"The method {part.name!r} cannot work with a model {kind}.")
    if words is None:
        raise JaxpromptError(f"A model {kind} needs words. Give each class a label word with --words (or words=).")
    method = method.settled(FitContext(labelled, True, False))
    template = method.framing.template(given_template(options), fields)
    max_length = int(options.max_length or _API_MAX_LENGTH)
    task = Task(method, template, tuple(classes), tuple(words.values()), max_length, int(options.seed))
    if options.probabilities:
        return SavedProbabilities(task, options.probabilities)
    if options.model is None:
        raise JaxpromptError("With endpoint, model must be the name that the server knows its model by.")
    return ApiPredictor(task, Endpoint(str(options.endpoint), str(options.model), options.concurrency))


def new_model(
    options: Options,
    fields: Sequence[str],
    classes: Sequence[Label],
    words: Words | None,
    labelled: bool,
    sibling: PromptModel | None = None,
) -> PromptModel:
    """Return an untrained local model for the options.

    `sibling` is an existing model with the same backbone, whose located files and tokenizer are reused.
    """
    source, max_length = find_backbone(options, sibling)
    tokenizer = sibling.tokenizer if sibling else Tokenizer(source)
    task = new_task(options, fields, classes, words, labelled, tokenizer, max_length)
    return _placed(options, PromptModel(source, task, tokenizer))


def new_task(
    options: Options,
    fields: Sequence[str],
    classes: Sequence[Label],
    words: Words | None,
    labelled: bool,
    tokenizer: Tokenizer,
    max_length: int,
) -> Task:
    """Return the task that the options describe, with the method's defaults, template and label words filled in."""
    layers, method = _train_layers(options), compose(options.method)
    everything = layers == "all" or (layers is None and options.recipe == "paper")
    supplier = next((part for part in method if part.supplies_words), None)
    method = method.settled(FitContext(labelled, bool(words or supplier), everything))
    template = method.framing.template(given_template(options), fields)
    label_words = tuple(words.values()) if words else None
    if supplier:
        label_words = supplier.label_words(classes, label_words, tokenizer)
    views = given_views(options, template)
    return Task(method, template, tuple(classes), label_words, max_length, int(options.seed), views)


def new_reader(
    options: Options, template: Template, classes: Sequence[Label], sibling: PromptModel | None
) -> PromptModel:
    """Return a frozen model for extracting features, which uses `template` unchanged.

    If `sibling` is given, the new model shares its weights.
    """
    source, longest = find_backbone(replace(options, max_length=None), sibling)
    max_length = min(options.max_length, source.config.max_length) if options.max_length else longest
    task = Task(compose(options.method), template, tuple(classes), None, int(max_length), int(options.seed))
    return sibling.for_task(task) if sibling else _placed(options, PromptModel(source, task))


def _placed(options: Options, model: PromptModel) -> PromptModel:
    model.place(options)
    return model


def find_backbone(options: Options, sibling: PromptModel | None = None) -> tuple[Source, int]:
    """Return the source of the pretrained model, and the maximum number of tokens in a prompt."""
    model = MASKED_MODEL if options.model is None else options.model
    if (Path(model) / MANIFEST).is_file() and not (Path(model) / "config.json").exists():
        raise JaxpromptError(
            f"{model} is a saved model, and training starts from a backbone. "
            "Open it with load, or export it to use it as a backbone."
        )
    source = sibling.source if sibling else locate(model)
    longest = source.config.max_length
    if (options.max_length or 0) > longest:
        raise JaxpromptError(
            f"max_length={options.max_length} is more than the {longest} tokens that {model} reads. Lower it."
        )
    return source, int(options.max_length or min(longest, _DEFAULT_MAX_LENGTH))


def require_zero_shot(options: Options, unlabelled: bool) -> None:
    """Raise an error if a component needs labelled rows. `unlabelled` says whether there are unlabelled texts."""
    method = compose(options.method)
    for part in method:
        if part.needs_labels and not (unlabelled and part.learns_unlabelled):
            either = ", or unlabelled texts" * part.takes_support
            raise JaxpromptError(f"The method {part.name!r} needs labelled rows{either}. Fit it on some first.")


def ready_to_train(options: Options, predictor: Predictor, rows: int) -> Recipe:
    """Return the recipe for this number of rows, and place the predictor on devices with enough memory to train it."""
    recipe = choose_recipe(options, rows, local_models(predictor)[0].source.config.depth)
    predictor.place(options, recipe.train_layers)
    return recipe


def choose_recipe(options: Options, rows: int, depth: int) -> Recipe:
    """Return the training hyperparameters for `rows` training rows and a backbone of `depth` layers."""
    check_trainable(options)
    layers = _train_layers(options)
    if layers is not None and layers != "all" and layers > depth:
        raise JaxpromptError(
            f"train_layers={layers}, but {options.model or MASKED_MODEL} has {depth} layers. Use fewer, or 'all'."
        )
    batch_size, accumulation = int(options.batch_size or Recipe.batch_size), int(options.gradient_accumulation or 1)
    recipe = RECIPES[options.recipe](
        rows, depth, batch_size=batch_size * accumulation, train_layers=layers, steps=options.steps
    )
    check_count("steps times gradient_accumulation", recipe.steps * accumulation, 1, MOST_STEPS)
    rule = "adam" if options.optimizer is None else options.optimizer
    weight_decay = _ADAMW_DECAY * (rule == "adamw") if options.weight_decay is None else float(options.weight_decay)
    recipe = replace(
        recipe,
        batch_size=batch_size,
        warmup=recipe.warmup if options.warmup is None else float(options.warmup),
        check_every=int(options.check_every or recipe.check_every),
        decay=options.schedule or recipe.decay,
        optimizer=Optimizer(rule, weight_decay, accumulation),
    )
    if options.learning_rate is None:
        return recipe
    # With the backbone frozen, the rate that a user gives is meant for the prompt.
    return replace(recipe, learning_rate=float(options.learning_rate), one_rate=layers == 0)


def _train_layers(options: Options) -> Layers | None:
    """Return the number of top layers to train, "all", or None to use the recipe's default."""
    given = [name for name in TRAINING_OPTIONS if getattr(options, name)]
    for part in compose(options.method):
        rule = f"the backbone stays frozen, so training options do not apply. Leave out {listing(given)}"
        part.require(not (part.needs_frozen_backbone and given), rule)
    frozen = options.train_layers is None and any(part.freezes_backbone for part in compose(options.method))
    return 0 if frozen else options.train_layers
