"""PADA's fit, from a classifier's options."""

from dataclasses import replace

from jaxprompt.engine.training.run import History
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.memory import LabelledRows, row_text
from jaxprompt.options import Options
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.text_generator import Pairs
from jaxprompt.prompts.class_names import plain_words
from jaxprompt.strategies import generation as authoring
from jaxprompt.strategies.pada import DomainPrompter, domain_features
from jaxprompt.strategies.procedures import Pada
from jaxprompt.strategies.training_data import TrainingData

DOMAIN = "domain"
DOMAIN_PROMPTER = "google-t5/t5-base"


def by_pada(options: Options, known: TrainingData) -> tuple[DomainPrompter, History]:
    """The rows have a field for their domain, which prediction does without."""
    assert known.train is not None
    options, fields = replace(options, model=options.model or DOMAIN_PROMPTER), [*known.fields[:-1]]
    prompter = authoring.new_answer_scorer(
        DomainPrompter, Pada, options, fields, known.classes, map(plain_words, known.classes)
    )

    def apart(data: LabelledRows) -> tuple[LabelledRows, list[str]]:
        if not all(row[DOMAIN].strip() for row in data.rows):
            raise JaxpromptError("The method 'pada' needs every labelled row's domain, and some are blank.")
        rows = [{field: row[field] for field in fields} for row in data.rows]
        return LabelledRows(rows, data.labels), [plain_words(row[DOMAIN]) for row in data.rows]

    data, domains = apart(known.train)
    check_training_rows(options.verbose, prompter, data.rows)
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
