"""The few-shot text classifier."""

import math
import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax import Array

from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators import labelling
from jaxprompt.estimators.base import NeedsTraining, PathLike, settings_of
from jaxprompt.estimators.base_classifier import BaseClassifier
from jaxprompt.estimators.reading import Given, read_labelled, read_training_data
from jaxprompt.estimators.store import Store
from jaxprompt.models import Params
from jaxprompt.models.transformer import Transformer
from jaxprompt.options import SUGGESTED_ROWS, Searching, check_count, check_trainable
from jaxprompt.persistence.export import export
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import local_models
from jaxprompt.predictors.record import TrainingRecord
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.search import searching

if TYPE_CHECKING:
    import pandas


class PromptClassifier(BaseClassifier):
    """A text classifier made from a language model and a prompt.

    If you give `descriptions` or `words`, it can predict without `fit`. Its methods accept data as texts, rows
    (dictionaries, a DataFrame or a Hugging Face data set), a file name, `tfds:NAME`, or the result of
    `jaxprompt.data.read`.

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
            X: the labelled rows, or a list of files or DataFrames. Leave it out to learn from the descriptions or from
                `unlabeled` alone.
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
        predictor.labelled = TrainingRecord.of(len(data.classes), data.train, data.dev)
        for name in self.__dict__.pop("_strategy_attributes", ()):
            delattr(self, name)
        self._strategy_attributes = list(runtime.attributes)
        for name, value in runtime.attributes.items():
            if isinstance(value, Predictor):
                described = vars(value.options or options)
                value = type(self)(**described)._fitted(value, described, data.columns)
            setattr(self, name, value)
        used = vars(predictor.options or options) | {"descriptions": data.descriptions}
        return self._fitted(predictor, used, data.columns)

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

    def suggest(
        self,
        X: Any,
        out: PathLike | None = None,
        *,
        rows: int = SUGGESTED_ROWS,
        columns: Columns | None = None,
        overwrite: bool = False,
    ) -> "pandas.DataFrame":
        """Choose the rows that are most worth labelling next.

        They are varied, the model is unsure of them, and they favour classes that have few rows or none. Rows that the
        model was fitted on, and rows that have a label, are skipped.

        Args:
            X: the pool of texts, as a table, a file name or any other source of data.
            out: a .xlsx, .csv, .tsv, .jsonl or .parquet file to write the rows in, or "-" for standard output.
            rows: the number of rows to choose.
            columns: the column that holds each field, if that is not clear from the column names.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            The chosen rows with their columns, an empty `label` to fill in, and the model's `prediction`, `confidence`
            and `novelty`. Once it is filled in, the table can be given to `fit`.

        Example:
            `classifier.suggest("pool.csv", "next.xlsx", rows=40)`
        """
        check_count("rows", rows, 1, labelling.MOST_SUGGESTED)
        data = self._open_new(X, columns)
        writer = Writer(out, data, labelling.suggestion_columns(self._classes(), self._sets()), overwrite, False)
        model = self._predictor_for(data)
        chosen = labelling.suggest(model, data, rows, getattr(self, "columns_", {}), self.verbose)
        if out is not None and model.placement.writes_files:
            writer.write_selection(chosen)
        return writer.frame([chosen], X)

    def review(
        self,
        X: Any,
        y: Any = None,
        *,
        out: PathLike | None = None,
        rows: int | None = None,
        columns: Columns | None = None,
        overwrite: bool = False,
    ) -> labelling.Review:
        """Rank labelled rows by how likely their labels are to be wrong. The classifier is not changed.

        The method "auto" predicts each row from the other rows, so the classifier need not be fitted.

        Args:
            X: the labelled rows, as for `fit`.
            y: the label of each row. By default, the labels are read from a column of `X`.
            out: a .xlsx, .csv, .tsv, .jsonl or .parquet file to write the rows in, or "-" for standard output.
            rows: the number of rows to list, besides other copies of their texts. By default, all are listed.
            columns: the column that holds each field and the label, if that is not clear from the column names.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            A pair of DataFrames. `rows` has the likeliest mistakes first, with their columns, their `row` number, the
            model's `prediction` and `confidence`, the `label_probability` and the `nearest` rows. `confused` has the
            pairs of classes that the model cannot tell apart.

        Example:
            `classifier.review("labelled.csv").rows.head(20)`
        """
        if rows is not None:
            check_count("rows", rows, 1)
        given = Given(self._open, self._kind, X, y, None, None, columns)
        return labelling.review(self._options(), given, out, rows, overwrite)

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
        fitted.labelled = predictor.labelled
        return type(self)(**self.get_params(deep=False))._fitted(
            fitted, self._options_to_save(), getattr(self, "columns_", {})
        )
