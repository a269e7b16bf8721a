"""Two procedures for when the labels are missing, or are from other domains: LOTClass and PADA."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprompt.engine.objective import Objective
from jaxprompt.engine.training import train
from jaxprompt.engine.trial import History
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods import fitting
from jaxprompt.methods.author import Pairs
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.lotclass import LotClass
from jaxprompt.methods.memory import LabelledRows, row_text
from jaxprompt.methods.pada import DomainPrompter, domain_features
from jaxprompt.methods.procedures import Pada
from jaxprompt.prompts.class_names import plain_words
from jaxprompt.prompts.encoding import Row
from jaxprompt.tasks import authoring, planning
from jaxprompt.tasks.examples import Examples
from jaxprompt.tasks.options import Options
from jaxprompt.tasks.progress import progress_bar, say, training_progress

DOMAIN = "domain"
DOMAIN_PROMPTER = "google-t5/t5-base"


def by_lotclass(
    options: Options, settings: LotClass, known: Examples, pool: Sequence[Row]
) -> tuple[Learner, Options, History]:
    """The result is a model with no prompt, and the options that describe it."""
    assert known.words is not None
    reader = planning.new_learner(replace(options, method="cloze", template=None), ("text",), known.classes, None, True)
    settings.require(reader.source.config.kind == "masked", "the model must be a masked language model")
    options = replace(options, method="finetune", words=None)
    learner = planning.new_learner(options, known.fields, known.classes, None, True, reader)
    examples = learner.examples(pool)
    with progress_bar(options.verbose, "Reading", len(pool), "text") as bar:
        masked, vocabularies = settings.telling_words(reader, examples, list(known.words.values()), bar.update)
    del reader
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
    history.kept_step = len(history.losses)
    return learner, options, history


def by_pada(options: Options, known: Examples) -> tuple[DomainPrompter, History]:
    """The rows have a field for their domain, which prediction does without."""
    assert known.train is not None
    options, fields = replace(options, model=options.model or DOMAIN_PROMPTER), [*known.fields[:-1]]
    prompter = authoring.new_answerer(
        DomainPrompter, Pada, options, fields, known.classes, map(plain_words, known.classes)
    )

    def apart(data: LabelledRows) -> tuple[LabelledRows, list[str]]:
        if not all(row[DOMAIN].strip() for row in data.rows):
            raise JaxpromptError("The method 'pada' needs every labelled row's domain, and some are blank.")
        rows = [{field: row[field] for field in fields} for row in data.rows]
        return LabelledRows(rows, data.labels), [plain_words(row[DOMAIN]) for row in data.rows]

    data, domains = apart(known.train)
    features = domain_features(list(map(row_text, data.rows)), domains)
    if len(features) < 2:
        raise JaxpromptError(f"The method 'pada' needs rows of two domains or more, and all are {domains[0]!r}.")
    checking: Pairs | None = None
    if known.dev:
        dev, dev_domains = apart(known.dev)
        if unknown := set(dev_domains) - features.keys():
            raise JaxpromptError(f"The dev rows must be of the training rows' domains, and not {listing(unknown)}.")
        checking = prompter.pairs(dev, dev_domains, features, writing=False)
    return prompter, authoring.tune(prompter, options, prompter.pairs(data, domains, features, writing=True), checking)
