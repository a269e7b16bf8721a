"""The few-shot text classifier."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax import Array
from sklearn.base import ClassifierMixin

from jaxprompt.data import Dataset, Table, read
from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.results import Prediction, Predictions
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.label_sets import SetRule, open_labelled, without_flags
from jaxprompt.data.schema.weights import sample_weights
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.base import Estimator, NeedsTraining, PathLike, is_empty, settings_of
from jaxprompt.estimators.reading import Given, read_labelled, read_training_data
from jaxprompt.estimators.store import Store, neighbours
from jaxprompt.metrics import evaluation
from jaxprompt.metrics.figures import plot_destination
from jaxprompt.models import Params
from jaxprompt.models.transformer import Transformer
from jaxprompt.options import Searching, check_count, check_trainable
from jaxprompt.persistence.export import export
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.coverage import Coverage
from jaxprompt.predictors.prompt_model import local_models
from jaxprompt.progress import progress_bar
from jaxprompt.strategies import prompting
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.search import searching
from jaxprompt.strategies.selection import choose_strategy, require_data
from jaxprompt.strategies.training_data import TrainingData

if TYPE_CHECKING:
    import pandas


class PromptClassifier(ClassifierMixin, Estimator):
    """A text classifier made from a language model and a prompt.

    If you give `words`, it can predict zero-shot, without `fit`. Its methods accept data as texts, rows (dictionaries,
    a DataFrame or a Hugging Face data set), a file name, `tfds:NAME`, or the result of `jaxprompt.data.read`.

    Args:
        model: a language model's Hugging Face name or folder.
        template: the prompt template, such as "{text} It was {mask}.", or a list of templates for an ensemble.
        words: the label word or words of each class.
        **options: the other fields of `jaxprompt.options.Options`, such as `method` and `steps`.

    Returns:
        An unfitted classifier.

    Example:
        `PromptClassifier().fit(texts, labels).predict(["A fine film."])`
    """

    _kind, _has_classes = "classifier", True

    def fit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        dev: Any = None,
        unlabeled: Any = None,
        columns: Columns | None = None,
        sample_weight: Any = None,
    ) -> Self:
        """Train the classifier, always starting from the pretrained backbone.

        Args:
            X: the labelled rows. Leave it out to learn from `unlabeled` alone.
            y: the label of each row. By default, the labels are read from a column of `X`.
            dev: the data on which checkpoints and prompts are chosen, as `(texts, labels)` or rows with a label column.
            unlabeled: unlabelled texts, for methods such as "auto", "cotrain" and "pet". If there are no labelled rows,
                "retrieval" fills its store with these texts.
            columns: the column that holds each field and the label, if that is not clear from the column names.
            sample_weight: how much each row of `X` counts, as one number for each row or as the name of a column.

        Returns:
            This classifier, fitted.

        Example:
            `classifier.fit("train.csv", dev="dev.csv")`
        """
        check_trainable(options := self._options())
        given = Given(self._open, self._kind, X, y, dev, unlabeled, columns, sample_weight)
        strategy, data = read_training_data(options, given)
        predictor = strategy.fit(data, runtime := Runtime(options))
        for name in self.__dict__.pop("_strategy_attributes", ()):
            delattr(self, name)
        self._strategy_attributes = list(runtime.attributes)
        for name, value in runtime.attributes.items():
            if isinstance(value, Predictor):
                described = vars(value.options or options)
                value = type(self)(**described)._fitted(value, described, data.columns)
            setattr(self, name, value)
        return self._fitted(predictor, vars(predictor.options or options), data.columns)

    def search(
        self, X: Any, y: Any = None, *, dev: Any = None, columns: Columns | None = None, **settings: Any
    ) -> "pandas.DataFrame":
        """Search for better prompts and rank them. The classifier is not changed.

        Args:
            X: the labelled rows.
            y: the label of each row. By default, the labels are read from a column of `X`.
            dev: the labelled data on which the prompts are ranked. By default, half of `X` is held out for this.
            columns: the column that holds each field and the label, if that is not clear from the column names.
            **settings: the fields of `jaxprompt.options.Searching`, such as `find`.

        Returns:
            A DataFrame with one row for each prompt. Pass a row's `template` and `words` to a new classifier, or its
            `arguments` to `jaxprompt fit`.

        Example:
            `classifier.search(texts, labels, find="words")`
        """
        examples = read_labelled(self._options(), Given(self._open, self._kind, X, y, dev, None, columns))
        return searching.search(self._options(), settings_of(Searching, settings), examples)

    @property
    def members_(self) -> list[dict[str, Any]]:
        """The members of a fitted ensemble, each as a dictionary of its `template`, `words`, `weight` and `score`."""
        if not (members := hasattr(self, "predictor_") and self.predictor_.describe_members()):
            raise NeedsTraining("Only a classifier fitted with several templates has members.")
        return members

    @property
    def explanation_(self) -> dict[str, Any]:
        """A dictionary of what the method "auto" chose and why. Its `options` entry recreates the same classifier."""
        if not (explanation := hasattr(self, "predictor_") and self.predictor_.explanation):
            raise NeedsTraining("Only a classifier fitted with 'auto' has an explanation.")
        return deepcopy(explanation)

    @property
    def store(self) -> Store:
        """The stored examples that the method uses to predict. You can edit them without retraining."""
        if not hasattr(self, "predictor_") or self.predictor_.memory is None:
            raise NeedsTraining(
                "Only a classifier fitted with 'retrieval', 'demonstrations' or 'in-context' stores examples."
            )
        return Store(self._predictor(()), self._open_new)

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`."""
        classes = self._classes()
        return np.array(classes, dtype=None if {*map(type, classes)} in ({int}, {float}, {bool}) else object)

    def predict(self, X: Any, *, columns: Columns | None = None) -> np.ndarray:
        """Predict the label of each row.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            An array with one label for each row. A multi-label classifier gives each row a list of labels, or returns a
            `[rows, classes]` matrix of 0 and 1 if it was trained on such a matrix.

        Example:
            `classifier.predict(["A fine film.", "Dull."])`
        """
        probabilities, sets = self.predict_proba(X, columns=columns), self._sets()
        if sets is None:
            return self.classes_[probabilities.argmax(axis=1)]
        chosen, classes = sets.chosen(probabilities), self._classes()
        if sets.as_matrix:
            return chosen.astype(int)
        return np.fromiter((list(compress(classes, row)) for row in chosen), object, len(chosen))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy on labelled rows.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            y: the true label of each row.
            sample_weight: the weight of each row. By default, all rows count equally.

        Returns:
            The accuracy, from 0 to 1. A multi-label row is correct only if its whole set of labels is.

        Example:
            `classifier.score(texts, labels)`
        """
        data, sets, classes = self._open_new(X, None, y, labelled=True), self._sets(), self._classes()
        right = []
        for items, probabilities in self._probabilities(data):
            for item, shares in zip(items, probabilities, strict=True):
                found = _decision(shares, classes, sets)
                found, wanted = (found, item.label) if sets else ([found], [item.label])
                right.append(set(found) == set(wanted) or set(map(label_key, found)) == set(map(label_key, wanted)))
        return float(np.average(right, weights=None if sample_weight is None else sample_weights(data, sample_weight)))

    def predict_proba(self, X: Any, *, columns: Columns | None = None) -> np.ndarray:
        """Predict the class probabilities of each row.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            A `[rows, classes]` array, with columns in the order of `classes_`.

        Example:
            `classifier.predict_proba(["A fine film."])`
        """
        if is_empty(X):
            return np.zeros((0, len(self._classes())))
        return np.concatenate([shares for _, shares in self._probabilities(self._open_new(X, columns))])

    def predict_file(
        self,
        X: Any,
        out: PathLike | None = None,
        *,
        columns: Columns | None = None,
        top_k: int = 0,
        min_confidence: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        """Write each row of `X` to a file, with its prediction and class probabilities.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            out: a .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output.
            columns: the column that holds each field, if that is not clear from the column names.
            top_k: also list this number of the most likely labels, in order.
            min_confidence: leave the prediction empty if the top label's probability is below this value. A multi-label
                classifier lists the labels that reach this value.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            None. The results are written in chunks, as they are computed.

        Example:
            `classifier.predict_file("reviews.csv", "predictions.csv", top_k=3)`
        """
        check_count("top_k", top_k, 0)
        if not 0 <= min_confidence <= 1:
            raise JaxpromptError(f"min_confidence must be from 0 to 1, not {min_confidence!r}.")
        data, classes, sets = self._open_new(X, columns), self._classes(), self._sets()
        writer = Writer(out, data, Predictions(classes, min(top_k, len(classes)), bool(sets)), overwrite)

        def decide(shares: list[float]) -> Prediction:
            ranked = sorted(range(len(classes)), key=shares.__getitem__, reverse=True)
            return Prediction(
                _decision(shares, classes, sets, min_confidence), shares, [classes[at] for at in ranked[:top_k]]
            )

        chunks = (
            list(zip(items, map(decide, probabilities.tolist()), strict=True))
            for items, probabilities in self._probabilities(data)
        )
        self._write(self._predictor(data.fields), writer, chunks)

    def evaluate(
        self, X: Any, y: Any = None, *, columns: Columns | None = None, mistakes: int = 10, plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Evaluate the classifier on labelled rows.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            y: the true label of each row. By default, the labels are read from a column of `X`.
            columns: the column that holds each field and the label, if that is not clear from the column names.
            mistakes: the number of most confident mistakes to list.
            plot: a PNG, SVG or PDF file to draw the confusion matrix in.

        Returns:
            A dictionary of overall metrics such as `accuracy`, the `per_class` metrics, the `confusion` matrix (unless
            rows have several labels) and the `mistakes`.

        Example:
            `classifier.evaluate("test.csv")["accuracy"]`
        """
        check_count("mistakes", mistakes, 0)
        if (sets := self._sets()) and plot is not None:
            raise JaxpromptError("Rows with several labels have no confusion matrix to plot.")
        picture = None if plot is None else plot_destination(plot)
        data, classes = self._open_new(X, columns, y, labelled=True), self._classes()
        unseen = evaluation.unseen_labels(data, classes)
        if sets:
            return evaluation.evaluate_sets(self._probabilities(data), classes, unseen, mistakes, sets)
        predictor, index = self._predictor(data.fields), {label_key(label): at for at, label in enumerate(classes)}
        right = np.zeros(len(predictor.members))

        def tally(items: list[Item], member_logits: np.ndarray) -> None:
            gold = [index.get(label_key(item.label), -1) for item in items]
            right[:] += (member_logits.argmax(axis=2) == gold).sum(axis=1)

        report = evaluation.evaluate(
            self._probabilities(data, tally), classes, unseen, mistakes, self._kind == "relation"
        )
        if members := predictor.describe_members():
            report["members"] = [
                member | {"score": count / data.size} for member, count in zip(members, right.tolist(), strict=True)
            ]
        if picture is not None and self._predictor(data.fields).placement.writes_files:
            evaluation.plot_confusion(report["confusion"], picture)
        return report

    def inspect(
        self, X: Any, *, columns: Columns | None = None, rows: int = 5, top_words: int = 5
    ) -> list[dict[str, Any]]:
        """Show what the model sees and predicts for the first few rows.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.
            rows: the number of rows to inspect.
            top_words: the number of words to list at each mask, and the maximum number of neighbours to list.

        Returns:
            A dictionary for each row, with the prompt and its tokens, the text that was truncated, the most likely
            words at each mask, and the prediction. With "retrieval", it also lists the nearest stored examples.

        Example:
            `classifier.inspect(["A fine film."])[0]["top_words"]`
        """
        check_count("rows", rows, 1, 1000)
        check_count("top_words", top_words, 1)
        data = self._open_new(X, columns)
        items, model = list(islice(data, rows)), self._predictor(data.fields)
        texts, classes = [item.fields for item in items], model.task.classes
        reports = model.inspect(texts, top_words)
        nearest = neighbours(model, texts) if model.task.method.filling("store") else [[] for _ in texts]
        for item, report, shares, near in zip(
            items, reports, model.probabilities(model.logits(texts)), nearest, strict=True
        ):
            report |= {
                "row": item.number,
                "neighbours": near[:top_words],
                "prediction": _decision(shares, classes, self._sets()),
            }
            report["probabilities"] = dict(zip(classes, shares.tolist(), strict=True))
        return reports

    def warm_up(self) -> Self:
        """Compile the model for every length that a single row can have, so that later predictions start quickly.

        With an ensemble or demonstrations, a few more shapes may still be compiled later.

        Returns:
            This classifier.

        Example:
            `classifier = PromptClassifier.load("model/").warm_up()`
        """
        model = self._predictor(self._fields() or ("text",))
        longest = max((member.task.max_length for member in local_models(model)), default=0)
        lengths = np.unique(np.geomspace(1, longest, 1 + math.ceil(math.log(longest, 1.25))).round()) if longest else ()
        for number, length in enumerate(lengths):  # the first word alternates, to avoid a shared prefix
            text = ("one", "two")[number % 2] + " the" * int(length - 1)
            model.logits([dict.fromkeys(model.fields, "the") | {model.fields[0]: text}])
        return self

    def export(self, folder: PathLike) -> None:
        """Export the whole fine-tuned model for PyTorch's transformers, with a script that runs it.

        Args:
            folder: a new or empty folder.

        Returns:
            None.

        Example:
            `classifier.export("exported/")`
        """
        export(self._to_save(), Path(os.path.expanduser(folder)))

    def as_function(self) -> tuple[Callable[..., Array], Params]:
        """Return the classifier as a pure JAX function and its parameters.

        After `auto`, the parameters are only those of the linear layer, and `encode` runs the frozen models.

        Returns:
            `(apply, params)`. `apply(params, inputs, dropout_key=None)` takes the result of `encode`, and returns
            `[rows, classes]` logits in the order of `classes_`. `params` is a flat dictionary of arrays.

        Example:
            `apply, params = classifier.as_function()`, and then `apply(params, classifier.encode(texts))`
        """
        return self._to_save().as_function()

    def encode(self, X: Any, *, columns: Columns | None = None) -> Any:
        """Turn rows into the inputs of the function that `as_function` returns.

        Args:
            X: any source of data, as for `predict`.
            columns: the column of each field, if that is not clear.

        Returns:
            An array, or a tuple of arrays, with one leading entry for each row.

        Example:
            `inputs = classifier.encode(["A fine film."])`
        """
        data = self._open_new(X, columns)
        return self._predictor(data.fields).encode([item.fields for item in data.items()])

    def with_params(self, params: Params | Transformer) -> Self:
        """Return a copy of this classifier that uses parameters which you have trained yourself.

        Args:
            params: the parameters from `as_function` or `models.load` after your training, or a trained `Transformer`.

        Returns:
            A fitted classifier, which can be evaluated, saved and exported. This one is not changed.

        Example:
            `PromptClassifier(name, template, words).with_params(params).save("model/")`
        """
        predictor = self._to_save()
        _, current = predictor.as_function()
        given = params.flat_params() if isinstance(params, Transformer) else params
        checked = {name: np.array(array, np.float32) for name, array in given.items()}
        for name, array in checked.items():
            if name not in current or array.shape != current[name].shape:
                raise JaxpromptError(f"This classifier has no parameter {name!r} of shape {array.shape}.")
            if not np.isfinite(array).all():
                raise JaxpromptError(f"The parameter {name!r} is not finite. Train again with a lower learning rate.")
        fitted = predictor.with_params(current | checked)
        return type(self)(**self.get_params(deep=False))._fitted(
            fitted, self._options_to_save(), getattr(self, "columns_", {})
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = tags.input_tags.one_d_array = True
        return tags

    def _classes(self) -> list[Label]:
        if hasattr(self, "predictor_"):
            return list(self.predictor_.task.classes)
        if (words := prompting.given_words(self._options())) is None:
            raise NeedsTraining(
                "This classifier has not been trained. Fit it, give it words to predict zero-shot, "
                "or open a saved one with PromptClassifier.load(folder)."
            )
        return list(words)

    def _sets(self) -> SetRule | None:
        return self.predictor_.task.sets if hasattr(self, "predictor_") else None

    def _predictor(self, fields: Sequence[str]) -> Predictor:
        """Return the fitted predictor, or else a zero-shot predictor, which is cached until the options change."""

        def zero_shot() -> Predictor:
            strategy = choose_strategy(options := self._options(), labelled=False)
            require_data(strategy, options, labelled=False, unlabelled=False)
            data = TrainingData(fields, self._classes(), prompting.given_words(options), {}, None, None)
            return strategy.fit(data, Runtime(options))

        model = getattr(self, "predictor_", None) or self._untrained((self.get_params(deep=False), fields), zero_shot)
        self._bring_up_to_date(model)
        return model

    def _to_save(self) -> Predictor:
        return self._predictor(self._fields() or ("text",))

    def _open(
        self,
        source: Any,
        fields: Sequence[str] | None,
        labels: Any,
        labelled: bool,
        columns: Columns | None,
        remembered: Columns,
        split: str,
        several: bool | None = False,
        classes: Sequence[Label] = (),
    ) -> Dataset:
        table = read(source, expect=self.expected_names(columns), split=split, annotated=self._annotated)
        given = {"labels": labels, "columns": columns or {}, "remembered": remembered}
        return self._announced(self._dataset(table, fields, labelled, given, several=several, classes=classes))

    def _dataset(
        self, table: Table, fields: Sequence[str] | None, labelled: bool, given: dict[str, Any], **sets: Any
    ) -> Dataset:
        if labelled:
            return open_labelled(table, fields, **given, **sets)
        return Dataset(table, fields, columns=without_flags(table, given["columns"]), remembered=given["remembered"])

    def _open_new(self, source: Any, columns: Columns | None, labels: Any = None, labelled: bool = False) -> Dataset:
        """Open data for prediction or evaluation, reusing the column names from training."""
        classes, sets, remembered = self._classes(), self._sets(), getattr(self, "columns_", {})
        return self._open(source, self._fields(), labels, labelled, columns, remembered, "test", bool(sets), classes)

    def _probabilities(
        self, data: Dataset, tally: Callable[[list[Item], np.ndarray], None] | None = None
    ) -> Iterator[tuple[list[Item], np.ndarray]]:
        """Yield each chunk of rows with its probabilities.

        For an ensemble, `tally` is called with each chunk and the logits of every member.
        """
        model = self._predictor(data.fields)
        counts = Coverage(model)
        with progress_bar(self.verbose, "Predicting", data.size * model.prompts_per_row(), "prompt") as bar:
            for items in data.chunks():
                counts.add(rows := [item.fields for item in items])
                logits, member_logits = model.logits_by_member(rows, bar.update)
                if tally and member_logits is not None:
                    tally(items, member_logits)
                yield items, model.probabilities(logits)
        counts.report(self.verbose)


def _decision(shares: Any, classes: Sequence[Label], sets: SetRule | None, least: float = 0.0) -> Any:
    """Return the predicted label, or None if its probability is below `least`. With `sets`, return a list of labels."""
    if sets:
        return list(compress(classes, sets.chosen(np.array([shares]), least)[0]))
    best = max(range(len(classes)), key=shares.__getitem__)
    return classes[best] if shares[best] >= least else None
