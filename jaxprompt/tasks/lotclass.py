"""LOTClass's three stages, from a classifier's options."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprompt.engine.objective import Objective
from jaxprompt.engine.training import train
from jaxprompt.engine.trial import History
from jaxprompt.errors import listing
from jaxprompt.methods import fitting
from jaxprompt.methods.heads import CLASS_BIASES
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.lotclass import LotClass
from jaxprompt.methods.memory import LabelledRows
from jaxprompt.methods.prompt_bias import is_imbalanced, offsets_for_shares, predicted_shares, sample_of
from jaxprompt.prompts.encoding import Row
from jaxprompt.tasks import planning
from jaxprompt.tasks.coverage import check_training_rows
from jaxprompt.tasks.examples import Examples
from jaxprompt.tasks.options import Options
from jaxprompt.tasks.progress import progress_bar, say, training_progress


def by_lotclass(
    options: Options, settings: LotClass, known: Examples, pool: Sequence[Row]
) -> tuple[Learner, Options, History]:
    """The result is a model with no prompt, and the options that describe it."""
    assert known.words is not None
    reader = planning.new_learner(replace(options, method="cloze", template=None), ("text",), known.classes, None, True)
    settings.require(reader.source.config.kind == "masked", "the model must be a masked language model")
    prompted = planning.new_learner(
        replace(options, method="cloze"), known.fields, known.classes, known.words, False, reader
    )
    prompted.backbone = reader.backbone
    sample = sample_of(pool, options.seed)
    imbalanced = is_imbalanced(prompted, sample, zero_shot := prompted.logits(sample))
    options = replace(options, method="finetune", words=None)
    learner = planning.new_learner(options, known.fields, known.classes, None, True, reader)
    check_training_rows(options.verbose, learner, pool)
    examples = learner.examples(pool)
    with progress_bar(options.verbose, "Reading", len(pool), "text") as bar:
        masked, vocabularies = settings.telling_words(reader, examples, list(known.words.values()), bar.update)
    del reader, prompted
    for label, words in zip(known.classes, vocabularies, strict=True):
        say(options.verbose, f"{label!r}: {listing(words, 8)}")

    recipe = planning.ready_to_train(options, learner, len(masked.examples))
    rows = LabelledRows([], masked.labels)
    params, objective = fitting.add_parameters(learner, rows, Objective.classifying(masked), recipe)
    with training_progress(options.verbose, recipe.steps) as watch:
        changes, history = train(learner.network, params, objective, recipe, learner.task.seed, progress=watch)
    learner.adopt(changes, None)
    with progress_bar(options.verbose, "Self-training", round(settings.epochs * len(pool)), "text") as bar:
        history.losses += settings.self_train(learner, examples, recipe, bar.update)
    if imbalanced:  # both stages even the classes
        offsets = offsets_for_shares(learner.logits(sample), predicted_shares(zero_shot))
        learner.adopt(learner.changes | {CLASS_BIASES: learner.changes[CLASS_BIASES] + offsets}, None)
    history.kept_step = len(history.losses)
    return learner, options, history
