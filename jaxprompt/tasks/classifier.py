"""The few-shot text classifier."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from jaxprompt.data import Dataset, metrics, read
from jaxprompt.data.columns import Columns
from jaxprompt.data.dataset import Item
from jaxprompt.data.figures import plot_destination
from jaxprompt.data.labels import Label
from jaxprompt.data.writing import Prediction, Writer
from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.api_scorer import ApiScorer
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.scorer import Scorer
from jaxprompt.tasks import exporting, learning, manifest, planning, saving
from jaxprompt.tasks.options import Options, check_count
from jaxprompt.tasks.progress import progress_bar, say
from jaxprompt.tasks.store import Store, neighbours

PathLike = str | os.PathLike[str]


class NeedsTraining(JaxpromptError, NotFittedError):
    """There are no label words to predict with, and `fit` has not been called."""


class UnknownOption(JaxpromptError, TypeError):
    """A keyword that the classifier does not take."""


class PromptClassifier(ClassifierMixin, BaseEstimator, Options):
    """A text classifier made from a language model and a prompt. `Options` describes its parameters.

    With `words` it predicts at once, zero-shot. Wherever it takes data, that may be texts, rows (dictionaries,
    a DataFrame, a Hugging Face data set), a file's name, `tfds:NAME`, or the result of `jaxprompt.data.read`.
    `columns` says which column holds a field or the label, where that is not clear.
    """

    learner_: Scorer
    columns_: dict[str, str]
    options_: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        for name in options.keys() - set(known := cls._get_param_names()):
            raise UnknownOption(f"Unknown option {name!r}. {suggest(name, known)}")
        return super().__new__(cls)

    def fit(
        self, X: Any = None, y: Any = None, *, dev: Any = None, unlabeled: Any = None, columns: Columns | None = None
    ) -> Self:
        """Train from the backbone. Without `y`, the labels are a column of `X`.

        `dev` is `(texts, labels)`, or data with a label column. The checkpoint that does best on it is kept.
        `unlabeled` texts are for the method "cotrain" or, with no labels at all, fill the store of "retrieval".
        """
        options = Options(**{field.name: getattr(self, field.name) for field in fields(Options)})
        learned = learning.learn(options, learning.Given(self._open, X, y, dev, unlabeled, columns))
        for name in ("prompted_", "small_", "rounds_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(
            {name: type(self)(**vars(own.options))._adopt(own) for name, own in learned.others.items()}
        )
        if learned.rounds:
            self.rounds_ = learned.rounds
        return self._adopt(learned)

    def _adopt(self, learned: learning.Learned) -> Self:
        self.learner_, self.columns_, self.history_ = learned.scorer, learned.columns, learned.history
        self.options_ = deepcopy(vars(learned.options))
        return self

    @property
    def store(self) -> Store:
        """The examples that the method predicts with. They can be edited without retraining."""
        if not hasattr(self, "learner_") or self.learner_.memory is None:
            raise NeedsTraining(
                "Only a classifier fitted with 'retrieval', 'demonstrations' or 'in-context' stores examples."
            )
        return Store(self._learner(()), self._open_new)

    @property
    def classes_(self) -> np.ndarray:
        classes = self._classes()
        return np.array(classes, dtype=None if {*map(type, classes)} in ({int}, {float}, {bool}) else object)

    def predict(self, X: Any, *, columns: Columns | None = None) -> np.ndarray:
        """Each row's label."""
        return self.classes_[self.predict_proba(X, columns=columns).argmax(axis=1)]

    def predict_proba(self, X: Any, *, columns: Columns | None = None) -> np.ndarray:
        """`[rows, classes]` probabilities, in the order of `classes_`."""
        if not isinstance(X, str) and hasattr(X, "__len__") and not len(X):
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
        """Stream each row of `X` with its prediction to `out`, or as JSON Lines to standard output.

        `top_k` adds the likeliest labels in order. The prediction is left empty where the likeliest label's
        probability is below `min_confidence`. `overwrite` lets `out` replace any file but the input.
        """
        check_count("top_k", top_k, 0)
        if not 0 <= min_confidence <= 1:
            raise JaxpromptError(f"min_confidence must be from 0 to 1, not {min_confidence!r}.")
        data, classes = self._open_new(X, columns), self._classes()
        writer = Writer(out, data, classes, min(top_k, len(classes)), overwrite)

        def decide(shares: list[float]) -> Prediction:
            ranked = sorted(range(len(classes)), key=shares.__getitem__, reverse=True)
            label = classes[ranked[0]] if shares[ranked[0]] >= min_confidence else None
            return Prediction(label, shares, [classes[at] for at in ranked[:top_k]])

        chunks = self._probabilities(data)
        if self._learner(data.fields).placement.writes_files:
            writer.write(list(zip(items, map(decide, shares.tolist()), strict=True)) for items, shares in chunks)
        else:
            deque(chunks, maxlen=0)

    def evaluate(
        self, X: Any, y: Any = None, *, columns: Columns | None = None, mistakes: int = 10, plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Overall and per-class metrics, the confusion matrix, and the most confident `mistakes`.

        `plot` names a PNG, SVG or PDF file to draw the confusion matrix in.
        """
        check_count("mistakes", mistakes, 0)
        picture = None if plot is None else plot_destination(plot, metrics.CONFUSION_PLOT)
        data, classes = self._open_new(X, columns, y, labelled=True), self._classes()
        unseen = metrics.unseen_labels(data, classes)
        report = metrics.evaluate(self._probabilities(data), classes, unseen, mistakes)
        if picture is not None and self._learner(data.fields).placement.writes_files:
            metrics.plot_confusion(report["confusion"], picture)
        return report

    def inspect(
        self, X: Any, *, columns: Columns | None = None, rows: int = 5, top_words: int = 5
    ) -> list[dict[str, Any]]:
        """For the first `rows`: the prompt as tokens, what was cut to fit, and the model's top words at each mask.

        With "retrieval", the nearest stored examples too.
        """
        check_count("rows", rows, 1, 1000)
        check_count("top_words", top_words, 1)
        data = self._open_new(X, columns)
        items, learner = list(islice(data, rows)), self._learner(data.fields)
        texts, classes = [item.fields for item in items], learner.task.classes
        reports = learner.inspect(texts, top_words)
        nearest = neighbours(learner, texts) if learner.task.method.filling("store") else [[] for _ in texts]
        for item, report, shares, near in zip(
            items, reports, softmax(learner.logits(texts), axis=1), nearest, strict=True
        ):
            report |= {"row": item.number, "neighbours": near[:top_words], "prediction": classes[shares.argmax()]}
            report["probabilities"] = dict(zip(classes, shares.tolist(), strict=True))
        return reports

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write what was trained, and the backbone's name and revision. `overwrite` replaces an earlier model."""
        learner = self._learner(self._fields() or ("text",))
        options = getattr(self, "options_", self.get_params(deep=False))
        description, parts = manifest.describe(learner, options, getattr(self, "columns_", {}))
        if not learner.placement.writes_files:
            return
        saving.write_folder(Path(os.path.expanduser(folder)), description, parts, overwrite)
        if learner.memory is not None:
            say(
                self.verbose,
                f"{folder} contains {len(learner.memory.rows):,} training texts, which its method predicts with.",
            )

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        backbone: PathLike | None = None,
        mmap: bool = False,
        devices: int | Literal["all"] | None = None,
        shard: bool | None = None,
        endpoint: str | None = None,
        concurrency: int = Options.concurrency,
    ) -> Self:
        """Open a saved classifier. `backbone` says where its backbone is, if that has moved.

        `mmap` leaves the keys of a retrieval store on disk, to be read as they are searched. One made with an
        API needs its `endpoint` again: a folder never decides where texts are sent.
        """
        machine: dict[str, Any] = {"devices": devices, "shard": shard, "endpoint": endpoint, "concurrency": concurrency}
        learner, options, columns = manifest.restore(
            Path(os.path.expanduser(folder)), backbone, mmap, Options(**machine)
        )
        classifier = cls(**options, **machine)
        classifier.learner_, classifier.options_, classifier.columns_ = learner, options, columns
        return classifier

    def export(self, folder: PathLike) -> None:
        """Write the whole tuned model as a folder for PyTorch's transformers, with a script that runs it."""
        exporting.export(self._learner(self._fields() or ("text",)), Path(os.path.expanduser(folder)))

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        """The column names that mark a file's header, for the `expect` of `jaxprompt.data.read`."""
        names = [*(self._fields() or ()), *(columns or {}).values(), *getattr(self, "columns_", {}).values()]
        return [name for name in map(str, names) if not name.lstrip("-").isdigit()]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = tags.input_tags.one_d_array = True
        return tags

    def _classes(self) -> list[Label]:
        if hasattr(self, "learner_"):
            return list(self.learner_.task.classes)
        if (words := planning.given_words(self)) is None:
            raise NeedsTraining("This classifier has not been trained. Fit it, or give it words to predict zero-shot.")
        return list(words)

    def _fields(self) -> Sequence[str] | None:
        return self.learner_.task.template.fields if hasattr(self, "learner_") else planning.given_fields(self)

    def _learner(self, fields: Sequence[str]) -> Scorer:
        """The trained learner, or else a zero-shot one, which is kept until the options change."""
        learner = getattr(self, "learner_", None)
        if learner is None:
            key = repr((self.get_params(deep=False), fields))
            if getattr(self, "_zero_shot_key", None) != key:
                planning.require_zero_shot(self, unlabelled=False)
                self._zero_shot = planning.new_scorer(self, fields, self._classes(), planning.given_words(self), False)
                self._zero_shot_key = key
            learner = self._zero_shot
        if isinstance(remote := getattr(learner, "scorer", learner), ApiScorer):  # a label model wraps one
            remote.endpoint = remote.endpoint.at(str(self.endpoint), self.concurrency)
        if not isinstance(learner, Learner):
            return learner
        learner.precision = planning.choose_precision(self)
        # Weights that had to be sharded for training stay so, and are not copied.
        shard = True if self.shard is None and learner.placement.sharded else self.shard
        learner.placement = planning.choose_placement(Options(devices=self.devices, shard=shard), learner)
        return learner

    def _open(
        self,
        source: Any,
        fields: Sequence[str] | None,
        labels: Any,
        labelled: bool,
        columns: Columns | None,
        remembered: Columns,
        split: str,
    ) -> Dataset:
        table = read(source, expect=self.expected_names(columns), split=split)
        data = Dataset(table, fields, labelled=labelled, labels=labels, columns=columns, remembered=remembered)
        say(self.verbose and (table.file is not None or len(table.columns) > 1), data.describe())
        return data

    def _open_new(self, source: Any, columns: Columns | None, labels: Any = None, labelled: bool = False) -> Dataset:
        self._classes()
        return self._open(source, self._fields(), labels, labelled, columns, getattr(self, "columns_", {}), "test")

    def _probabilities(self, data: Dataset) -> Iterator[tuple[list[Item], np.ndarray]]:
        learner = self._learner(data.fields)
        with progress_bar(self.verbose, "Predicting", data.size * learner.draws(), "prompt") as bar:
            for items in data.chunks():
                logits = learner.logits([item.fields for item in items], bar.update)
                if not np.isfinite(logits.max(axis=1)).all():
                    raise JaxpromptError(
                        "The model's output is not finite: its weights are damaged, or training diverged."
                    )
                yield items, softmax(logits.astype(np.float64), axis=1)
