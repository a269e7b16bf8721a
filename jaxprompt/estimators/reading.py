"""What `fit` does with each kind of data: labelled rows, unlabelled texts, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.data import Dataset
from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.label_sets import LabelSets, SetRule
from jaxprompt.data.schema.label_spellings import split
from jaxprompt.engine.training.run import History
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.estimators.base import split_dev
from jaxprompt.methods.core.component import PROCEDURE_SLOT
from jaxprompt.methods.core.composition import compose
from jaxprompt.options import Options, check_trainable
from jaxprompt.predictors import coverage
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.ensemble import EnsemblePredictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say, summary, training_progress
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import ensemble as ensembling
from jaxprompt.strategies import lotclass2 as lotclass
from jaxprompt.strategies import pada2 as pada
from jaxprompt.strategies import pet2 as pet
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies import training as fitting
from jaxprompt.strategies import training_data as examples
from jaxprompt.strategies.auto import explaining
from jaxprompt.strategies.auto import strategy as choosing
from jaxprompt.strategies.auto.settings import Auto
from jaxprompt.strategies.cotrain import strategy as cotraining
from jaxprompt.strategies.cotrain.loop import CoTrain
from jaxprompt.strategies.lotclass import LotClass
from jaxprompt.strategies.pet import Pet
from jaxprompt.strategies.procedures import Pada
from jaxprompt.strategies.training_data import TrainingData


class Given(NamedTuple):
    """`fit`'s arguments, and the way to open them."""

    open: Callable[..., Dataset]
    X: Any
    y: Any
    dev: Any
    unlabeled: Any
    columns: Columns | None


@dataclass(frozen=True)
class Learned:
    predictor: Predictor
    options: Options
    """Those that describe the scorer, which after a procedure are not the ones given."""
    columns: dict[str, str]
    history: History = field(default_factory=History)
    others: dict[str, "Learned"] = field(default_factory=dict)
    """By attribute, the models that a procedure made."""
    rounds: list[dict[str, Any]] = field(default_factory=list)


def learn(options: Options, given: Given) -> Learned:
    check_trainable(options)
    procedure = compose(options.method).filling(PROCEDURE_SLOT)
    if given.X is None and (given.y is not None or given.dev is not None or given.unlabeled is None):
        raise JaxpromptError("Give labelled rows or, for a method that learns from them, unlabelled texts alone.")
    if given.X is not None and (
        isinstance(procedure, Auto) or not (options.method or choosing.training_options(options))
    ):
        return _by_default(options, procedure if isinstance(procedure, Auto) else Auto(), given)
    if isinstance(procedure, Auto):
        raise JaxpromptError("The method 'auto' needs labelled rows. With none, use 'retrieval', 'cotrain' or 'pet'.")
    if isinstance(procedure, Pet):
        return _by_pet(options, procedure, given)
    if isinstance(procedure, LotClass):
        return _by_lotclass(options, procedure, given)
    if isinstance(procedure, Pada):
        return _by_pada(options, procedure, given)
    if procedure and not isinstance(procedure, CoTrain):
        kind = "a generator (--kind generator)" if procedure.writes else "a tagger (--kind ner)"
        raise JaxpromptError(f"The method {procedure.name!r} is for {kind}.")
    if (procedure or given.X is None) and ensembling.is_ensemble(options):
        raise JaxpromptError("Of the methods that learn from unlabelled texts, only 'pet' takes several templates.")
    if isinstance(procedure, CoTrain):
        return _by_cotraining(options, procedure, given)
    if given.X is not None and given.unlabeled is not None:
        if any(part.takes_support for part in compose(options.method)):
            return _from_labels(options, *_read_both(options, given))
        raise JaxpromptError(
            "Only 'auto', 'kpt', 'cotrain' and 'pet' take labelled rows and unlabelled texts together. Give one alone."
        )
    return _from_texts(options, given) if given.X is None else _from_labels(options, read_labelled(options, given))


def read_labelled(
    options: Options, given: Given, several: bool | None = False, fields: Sequence[str] | None = None
) -> TrainingData:
    """`several` says whether a row may have several labels. None leaves that to the data."""
    data = given.open(
        given.X, fields or prompting.given_fields(options), given.y, True, given.columns, {}, "train", several
    )
    classes, words = examples.classes_to_learn(data, prompting.given_words(options))
    if several is False and not (words or data.open_classes or isinstance(compose(options.method).framing, Auto)):
        _refuse_joined_labels(data, classes)
    if matrix := getattr(data, "matrix_columns", None):
        classes = [*matrix, *(label for label in classes if label not in matrix)]
        words = words and prompting.words_in_order(words, classes)
    training, checking, columns = examples.labelled_rows(data, classes), None, data.column_names()
    sets = SetRule(bool(training.labels.any(axis=1).all()), bool(matrix)) if isinstance(data, LabelSets) else None
    if not sets and not data.open_classes:
        _note_lone_rows(options, classes, training.labels)
    if (dev := given.dev) is not None:
        dev_X, dev_y = split_dev(dev)
        dev_data = given.open(
            dev_X, data.fields, dev_y, True, given.columns, columns, "validation", bool(sets), classes
        )
        checking = examples.labelled_rows(dev_data, classes, data.open_classes)
        if data.open_classes:
            checking = checking.only(np.flatnonzero(checking.labels < len(classes)))
            if not checking.rows:
                raise JaxpromptError(f"{dev_data.table.name} has no label in common with the training rows.")
    metric, blank = data.dev_metric(classes), data.unlabelled_rows()
    return TrainingData(data.fields, classes, words, columns, training, checking, sets, metric, blank)


def _refuse_joined_labels(data: Dataset, classes: Sequence[Label]) -> None:
    keys = set(map(label_key, classes))
    for label in classes:
        if len(parts := split(str(label).strip("[] "), "|;,")) > 1 and keys >= set(map(label_key, parts)):
            raise data.table.fault(
                data.first_rows[label],
                f"{label!r} is several labels, which only the method 'auto' learns. If it is one class, rename it.",
            )


def _note_lone_rows(options: Options, classes: Sequence[Label], labels: np.ndarray) -> None:
    lone = [classes[at] for at in np.flatnonzero(np.bincount(labels) == 1).tolist()]
    say(
        options.verbose and bool(lone),
        f"Only one row has the label {listing(lone)}. Check its spelling, or add rows: one cannot be held out.",
    )


def _read_both(options: Options, given: Given, several: bool | None = False) -> tuple[TrainingData, list[Row]]:
    """With the unlabelled texts. There may be no labelled ones."""
    if given.X is None:
        words = _required_words(options)
        known = TrainingData(prompting.given_fields(options) or (), list(words), words, {}, None, None)
    else:
        known = read_labelled(options, given, several)
        if given.unlabeled is None:
            return known, list(known.blank)
    data = given.open(given.unlabeled, known.fields or None, None, False, given.columns, known.columns, "train")
    known = known._replace(fields=data.fields, columns=data.column_names() | known.columns)
    return known, [*known.blank, *(item.fields for item in data.items())]


def _by_default(options: Options, settings: Auto, given: Given) -> Learned:
    """With no method, to name a model is to ask that it be tuned, unless the data is such as only `auto` takes."""
    known, pool = _read_both(options, given, settings.multi_label)
    if options.model and not (options.method or known.sets or given.unlabeled is not None):
        return _from_labels(options, known)
    stacked = choosing.fit(options, settings, examples.with_rows_from_words(known), pool)
    say(options.verbose, explaining.as_text(stacked.explanation))
    return Learned(stacked, options, known.columns)


def _from_labels(options: Options, known: TrainingData, support: Sequence[Row] = ()) -> Learned:
    if not any(part.keeps_examples for part in compose(options.method)) and known.metric is None:
        known = examples.with_rows_from_words(known)
    fields, classes, words, columns, training, checking, _, metric, blank = known
    support = support or blank
    predictor, history = ensembling.new_predictor(options, fields, classes, words, labelled=True), History()
    assert training is not None
    coverage.check_training_rows(options.verbose, predictor, training.rows)
    for member in predictor.members:
        if isinstance(member, PromptModel):
            member.support = support
    if isinstance(predictor, EnsemblePredictor):
        history = ensembling.fit(predictor, options, training, checking, metric)
    elif isinstance(predictor, PromptModel):
        recipe = planning.ready_to_train(options, predictor, len(training.rows))
        with training_progress(options.verbose, recipe.steps) as progress:
            history = fitting.fit(predictor, training, checking, recipe, progress, metric)
        say(options.verbose, summary(history))
    elif any(part.keeps_examples for part in predictor.task.method):
        fitting.fit_frozen(predictor, training, checking)
    else:
        raise JaxpromptError("This model has no weights to train. Use the method 'in-context' or 'cotrain'.")
    return Learned(predictor, options, columns, history)


def _by_pet(options: Options, settings: Pet, given: Given) -> Learned:
    known, pool = _read_both(options, given)
    settings.require(bool(pool), "unlabelled texts are needed, for the student to learn from")
    teaching = pet.teacher_options(options, settings, known)
    teachers, logits = pet.teach(teaching, settings, known, pool)
    student, studying, history = pet.distil(options, settings, known, pool, teachers, logits)
    return Learned(student, studying, known.columns, history, {"teachers_": Learned(teachers, teaching, known.columns)})


def _by_lotclass(options: Options, settings: LotClass, given: Given) -> Learned:
    settings.require(given.X is None, "there are only unlabelled texts, and words for the classes' names")
    known, pool = _read_both(options, given)
    model, own, history = lotclass.by_lotclass(options, settings, known, pool)
    return Learned(model, own, known.columns, history)


def _by_pada(options: Options, settings: Pada, given: Given) -> Learned:
    settings.require(
        given.X is not None and given.unlabeled is None, "there are only labelled rows, each with a domain"
    )
    settings.require(options.template is None, "the model writes its own prompts. Leave out the template")
    texts = {role: column for role, column in (given.columns or {}).items() if role != pada.DOMAIN}
    fields = given.open(given.X, None, None, False, texts, {}, "train").fields
    known = read_labelled(options, given, fields=(*fields, pada.DOMAIN))
    prompter, history = pada.by_pada(options, known)
    return Learned(
        prompter, options, {role: own for role, own in known.columns.items() if role != pada.DOMAIN}, history
    )


def _from_texts(options: Options, given: Given) -> Learned:
    planning.require_zero_shot(options, unlabelled=True)
    words = _required_words(options)
    data = given.open(given.unlabeled, prompting.given_fields(options), None, False, given.columns, {}, "train")
    model = planning.new_predictor(options, data.fields, list(words), words, labelled=False)
    if options.probabilities:
        raise JaxpromptError("Saved probabilities come with their own calibration, so they take no unlabelled texts.")
    coverage.check_training_rows(options.verbose, model, rows := [item.fields for item in data.items()])
    with progress_bar(options.verbose, "Labelling", data.size, "row") as bar:
        fitting.fit_unlabelled(model, rows, bar.update)
    return Learned(model, options, data.column_names())


def _by_cotraining(options: Options, settings: CoTrain, given: Given) -> Learned:
    _required_words(options)
    known, pool = _read_both(options, given)
    assert known.words is not None
    if not pool or given.dev is not None:
        raise JaxpromptError("The method 'cotrain' needs unlabelled texts, and makes its own dev set from them.")
    prompted, small, rounds = cotraining.run(options, settings, cotraining.Texts(known.words, pool, known.train))
    columns = known.columns
    both = {"prompted_": Learned(prompted, replace(options, method=list(prompted.task.method)), columns)}
    if small is not None:
        both["small_"] = Learned(small, cotraining.small_options(options, settings), columns)
    return replace(both.get(f"{settings.keep}_", both["prompted_"]), others=both, rounds=rounds)


def _required_words(options: Options) -> prompting.Words:
    if (words := prompting.given_words(options)) is None:
        raise JaxpromptError("With no labels, words must give each class a label word.")
    return words
