"""The half of the classifier that predicts and evaluates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import ClassifierMixin

from jaxprompt.data import Dataset, Table, read
from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.results import Predictions
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.label_sets import SetRule, open_labelled, without_flags
from jaxprompt.data.schema.sheets import as_filled_in
from jaxprompt.data.schema.weights import sample_weights
from jaxprompt.data.writing import Chunks, Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.base import Estimator, NeedsTraining, PathLike, is_empty
from jaxprompt.estimators.deciding import Scored, decision, score_chunks
from jaxprompt.estimators.store import neighbours
from jaxprompt.methods.core.memory import row_text
from jaxprompt.metrics import evaluation
from jaxprompt.metrics.figures import plot_destination
from jaxprompt.options import TARGET_ACCURACY, check_count, check_share
from jaxprompt.predictors.base import Predictor
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto.language import Language, language_mix
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.selection import choose_strategy, require_data
from jaxprompt.strategies.training_data import TrainingData, without_rows

if TYPE_CHECKING:
    import pandas

_ROWS_THAT_SHOW_THE_LANGUAGE = 200


class BaseClassifier(ClassifierMixin, Estimator):
    """An estimator that predicts classes, with its fitted predictor or zero-shot."""

    _kind, _has_classes = "classifier", True
    _language: Language = "English"
    """The language of the latest texts, which decides the models that an unfitted classifier uses."""

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`."""
        classes = self._classes()
        return np.array(classes, dtype=None if {*map(type, classes)} in ({int}, {float}, {bool}) else object)

    def predict(self, X: Any, *, columns: Columns | None = None, min_confidence: float = 0.0) -> np.ndarray:
        """Predict the label of each row.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.
            min_confidence: give None for a row whose top label has a lower probability than this. A multi-label
                classifier lists the labels that reach this value.

        Returns:
            An array with one label for each row. A multi-label classifier gives each row a list of labels, or returns a
            `[rows, classes]` matrix of 0 and 1 if it was trained on such a matrix.

        Example:
            `classifier.predict(["A fine film.", "Dull."])`
        """
        check_share("min_confidence", min_confidence)
        probabilities, sets = self.predict_proba(X, columns=columns), self._sets()
        if sets is None:
            labels = self.classes_[probabilities.argmax(axis=1)]
            is_sure = probabilities.max(axis=1) >= min_confidence
            return np.where(is_sure, labels.astype(object), np.array(None)) if min_confidence else labels
        chosen, classes = sets.chosen(probabilities, min_confidence), self._classes()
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
        for items, probabilities, _ in self._scored(data):
            for item, shares in zip(items, probabilities, strict=True):
                found = decision(shares, classes, sets)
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
        return np.concatenate([chunk.probabilities for chunk in self._scored(self._open_new(X, columns))])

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
        """Write each row of `X` to a file, with its prediction, confidence, novelty and class probabilities.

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
        writer, chunks = self._prediction_writer(X, out, columns, top_k, min_confidence, overwrite)
        self._write(self._predictor_for(writer.data), writer, chunks)

    def predict_frame(
        self, X: Any, *, columns: Columns | None = None, top_k: int = 0, min_confidence: float = 0.0
    ) -> "pandas.DataFrame":
        """Return each row of `X` with its prediction, confidence, novelty and class probabilities.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.
            top_k: also list this number of the most likely labels, in order.
            min_confidence: leave the prediction empty if its probability is below this value.

        Returns:
            A DataFrame with the columns that `predict_file` writes to a CSV file. It keeps the index of a DataFrame.

        Example:
            `classifier.predict_frame(texts).sort_values("novelty")`
        """
        if is_empty(X):
            import pandas

            return pandas.DataFrame(columns=Predictions(self._classes(), top_k).flat_names)
        writer, chunks = self._prediction_writer(X, None, columns, top_k, min_confidence, False)
        return writer.frame(chunks, X)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        columns: Columns | None = None,
        mistakes: int = 10,
        plot: PathLike | None = None,
        target_accuracy: float = TARGET_ACCURACY,
    ) -> dict[str, Any]:
        """Evaluate the classifier on labelled rows.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            y: the true label of each row. By default, the labels are read from a column of `X`.
            columns: the column that holds each field and the label, if that is not clear from the column names.
            mistakes: the number of most confident mistakes to list.
            plot: a PNG, SVG or PDF file to draw the confusion matrix and the curve of accuracy against coverage in.
            target_accuracy: the accuracy for which to find a `min_confidence`.

        Returns:
            A dictionary of overall metrics such as `accuracy`, the `per_class` metrics and the `mistakes`. Unless rows
            have several labels, it also has the `confusion` matrix, the `coverage` curve and the `threshold`.

        Example:
            `classifier.evaluate("test.csv")["accuracy"]`
        """
        check_count("mistakes", mistakes, 0)
        check_share("target_accuracy", target_accuracy)
        if (sets := self._sets()) and plot is not None:
            raise JaxpromptError("Rows with several labels have no confusion matrix to plot.")
        picture = None if plot is None else plot_destination(plot)
        data, classes = self._open_new(X, columns, y, labelled=True), self._classes()
        unseen = evaluation.unseen_labels(data, classes)
        predictor, index = self._predictor_for(data), {label_key(label): at for at, label in enumerate(classes)}
        right = np.zeros(len(predictor.members))

        def chunks() -> Iterator[tuple[list[Item], np.ndarray]]:
            for items, probabilities, outputs in self._scored(data):
                if outputs.member_logits is not None:
                    gold = [index.get(label_key(item.label), -1) for item in items]
                    right[:] += (outputs.member_logits.argmax(axis=2) == gold).sum(axis=1)
                yield items, probabilities

        if sets:
            return evaluation.evaluate_sets(chunks(), classes, unseen, mistakes, sets)
        report = evaluation.evaluate(chunks(), classes, unseen, mistakes, self._kind == "relation", target_accuracy)
        if members := predictor.describe_members():
            report["members"] = [
                member | {"score": count / data.size} for member, count in zip(members, right.tolist(), strict=True)
            ]
        if picture is not None and predictor.placement.writes_files:
            evaluation.plot(report, picture)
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
        items, model = list(islice(data, rows)), self._predictor_for(data)
        texts, classes = [item.fields for item in items], model.task.classes
        reports = model.inspect(texts, top_words)
        nearest = neighbours(model, texts) if model.task.method.filling("store") else [[] for _ in texts]
        for item, report, shares, near in zip(
            items, reports, model.probabilities(model.logits(texts)), nearest, strict=True
        ):
            report |= {
                "row": item.number,
                "neighbours": near[:top_words],
                "prediction": decision(shares, classes, self._sets()),
            }
            report["probabilities"] = dict(zip(classes, shares.tolist(), strict=True))
        return reports

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = tags.input_tags.one_d_array = True
        return tags

    def _classes(self) -> list[Label]:
        return list(self.predictor_.task.classes) if hasattr(self, "predictor_") else self._listed_classes(()).classes

    def _listed_classes(self, fields: Sequence[str]) -> TrainingData:
        """Return the task that the descriptions or the label words define, for predicting without `fit`."""
        if (data := without_rows(self._options(), fields)) is None:
            raise NeedsTraining(
                "This classifier has not been trained. Fit it, give it descriptions or words to predict zero-shot, "
                "or open a saved one with PromptClassifier.load(folder)."
            )
        return data

    def _sets(self) -> SetRule | None:
        return self.predictor_.task.sets if hasattr(self, "predictor_") else None

    def _predictor(self, fields: Sequence[str]) -> Predictor:
        """Return the fitted predictor, or else a zero-shot predictor, which is cached until the options change."""

        def zero_shot() -> Predictor:
            strategy = choose_strategy(options := self._options(), labelled=False)
            require_data(strategy, options, labelled=False, unlabelled=False)
            data = self._listed_classes(fields)._replace(language=self._language)
            return strategy.fit(data, Runtime(replace(options, verbose=options.verbose and not data.descriptions)))

        if (model := getattr(self, "predictor_", None)) is None:
            described = prompting.given_descriptions(self._options()), self._language
            model = self._untrained((self.get_params(deep=False), fields, described), zero_shot)
        self._bring_up_to_date(model)
        return model

    def _predictor_for(self, data: Dataset) -> Predictor:
        if self.descriptions is not None and not hasattr(self, "predictor_"):
            self._language = language_mix(
                [row_text(item.fields) for item in islice(data, _ROWS_THAT_SHOW_THE_LANGUAGE)]
            )
        return self._predictor(data.fields)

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
        if labelled and labels is None:
            table, columns = as_filled_in(table, columns)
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

    def _scored(self, data: Dataset) -> Iterator[Scored]:
        return score_chunks(self._predictor_for(data), data.chunks(), data.size, self.verbose)

    def _prediction_writer(
        self, X: Any, out: PathLike | None, columns: Columns | None, top_k: int, min_confidence: float, overwrite: bool
    ) -> tuple[Writer, Chunks]:
        """Return a writer for the predictions of `X`, and those predictions, which are computed as they are needed."""
        check_count("top_k", top_k, 0)
        check_share("min_confidence", min_confidence)
        data, classes, sets = self._open_new(X, columns), self._classes(), self._sets()
        writer = Writer(out, data, Predictions(classes, min(top_k, len(classes)), bool(sets)), overwrite)
        return writer, (chunk.predictions(classes, sets, top_k, min_confidence) for chunk in self._scored(data))
