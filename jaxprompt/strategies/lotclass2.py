"""LOTClass's three stages, from a classifier's options."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprompt.engine.training.loop import train
from jaxprompt.engine.training.objective import Objective
from jaxprompt.engine.training.run import History
from jaxprompt.errors import listing
from jaxprompt.methods.core.heads import CLASS_BIASES
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.prompt_bias import is_imbalanced, offsets_for_shares, predicted_shares, sample_of
from jaxprompt.options import Options
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say, training_progress
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import planning
from jaxprompt.strategies import training as fitting
from jaxprompt.strategies.lotclass import LotClass
from jaxprompt.strategies.training_data import TrainingData


def by_lotclass(
    options: Options, settings: LotClass, known: TrainingData, pool: Sequence[Row]
) -> tuple[PromptModel, Options, History]:
    """The result is a model with no prompt, and the options that describe it."""
    assert known.words is not None
    reader = planning.new_model(replace(options, method="cloze", template=None), ("text",), known.classes, None, True)
    settings.require(reader.source.config.kind == "masked", "the model must be a masked language model")
    prompted = planning.new_model(
        replace(options, method="cloze"), known.fields, known.classes, known.words, False, reader
    )
    prompted.backbone = reader.backbone
    sample = sample_of(pool, options.seed)
    imbalanced = is_imbalanced(prompted, sample, zero_shot := prompted.logits(sample))
    options = replace(options, method="finetune", words=None)
    model = planning.new_model(options, known.fields, known.classes, None, True, reader)
    check_training_rows(options.verbose, model, pool)
    examples = model.examples(pool)
    with progress_bar(options.verbose, "Reading", len(pool), "text") as bar:
        masked, vocabularies = settings.telling_words(reader, examples, list(known.words.values()), bar.update)
    del reader, prompted
    for label, words in zip(known.classes, vocabularies, strict=True):
        say(options.verbose, f"{label!r}: {listing(words, 8)}")

    recipe = planning.ready_to_train(options, model, len(masked.examples))
    rows = LabelledRows([], masked.labels)
    params, objective = fitting.add_parameters(model, rows, Objective.classifying(masked), recipe)
    with training_progress(options.verbose, recipe.steps) as watch:
        trained_params, history = train(model.network, params, objective, recipe, model.task.seed, progress=watch)
    model.set_state(trained_params, None)
    with progress_bar(options.verbose, "Self-training", round(settings.epochs * len(pool)), "text") as bar:
        history.losses += settings.self_train(model, examples, recipe, bar.update)
    if imbalanced:  # both stages even the classes
        offsets = offsets_for_shares(model.logits(sample), predicted_shares(zero_shot))
        model.set_state(model.trained_params | {CLASS_BIASES: model.trained_params[CLASS_BIASES] + offsets}, None)
    history.kept_step = len(history.losses)
    return model, options, history
