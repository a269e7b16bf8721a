"""The estimator that probes a masked language model for facts."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxprompt.data import read
from jaxprompt.data.results import Ranking
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.facts import ANY_RELATION, COLUMN_NAMES, Facts, read_prompts
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.estimators.base import Estimator, PathLike, is_empty
from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.method import FitContext
from jaxprompt.metrics.ranking import precision_at
from jaxprompt.options import TRAINING_OPTIONS, check_count, given_options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.ensemble_rules import EnsembleRule
from jaxprompt.predictors.fact_ranker import FactRanker
from jaxprompt.predictors.task import Task
from jaxprompt.progress import progress_bar, say
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies import planning

_RULES = ("uniform", "vote", "top-k", "accuracy", "learned")
_NOT_TAKEN = ("words", "views", *TRAINING_OPTIONS, "endpoint", "probabilities")


class FactProbe(Estimator):
    """Completes facts with a frozen masked language model, as in LAMA. It works without `fit`.

    docs/facts.md describes the data, the templates and the rules for weighting several templates.

    Args:
        model: a masked language model's Hugging Face name or folder.
        template: a template with `[X]` and `[Y]`, a list or file of them, or a dictionary of them by relation.
        **options: other fields of `jaxprompt.options.Options`, such as `method="ensemble:rule=top-k"`. Training options
            are not accepted.

    Returns:
        An unfitted probe.

    Example:
        `FactProbe(template="[X] was born in [Y] .").predict(["Dante"])`
    """

    _kind = "probe"

    def fit(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> Self:
        """Learn the weights of each relation's templates from known facts. The language model is not trained.

        Args:
            X: the facts, each with a `subject` and optionally a `relation`.
            y: the object of each fact. By default, the objects are read from a column of `X`.
            columns: the columns of the subject, relation and object, if they are not clear from their names.

        Returns:
            This probe, fitted.

        Example:
            `FactProbe(template="mined.jsonl").fit("known.jsonl").weights_`
        """
        ranker, data = self._new_ranker(labelled=True), self._open(X, y, True, columns, "train")
        usable = self._usable(ranker, data)
        with progress_bar(self.verbose, "Probing", len(usable), "fact") as bar:
            for relation, items in self._by_relation(ranker, data, usable).items() if ranker.settings.learns else ():
                objects: Any = [ranker.column(str(item.label)) for item in items]
                ranker.weigh(self._prompts_key(ranker, relation), _subjects(items), objects, bar.update)
        return self._fitted(ranker, self.get_params(deep=False), data.column_names())

    @property
    def weights_(self) -> dict[str, dict[str, float]]:
        """The weight of each template, as `{relation: {template: weight}}`."""
        ranker = self._ranker()
        return {
            name: dict(zip(texts, ranker.weights(name).tolist(), strict=True)) for name, texts in ranker.prompts.items()
        }

    def predict(self, X: Any, *, columns: Columns | None = None) -> list[str]:
        """Predict the object of each fact.

        Args:
            X: the subjects, or rows with a `subject` and a `relation`.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            A list with the most likely object of each row.

        Example:
            `probe.predict(["Dante"])`
        """
        chunks = () if is_empty(X) else self._top(self._open(X, None, False, columns, "test"), 1)
        return [next(iter(top)) for chunk in chunks for _, top in chunk]

    def predict_file(
        self,
        X: Any,
        out: PathLike | None = None,
        *,
        columns: Columns | None = None,
        top_k: int = 5,
        overwrite: bool = False,
    ) -> None:
        """Write each row of `X` to a file, with its `prediction` and its most likely objects.

        Args:
            X: the subjects, or rows with a `subject` and a `relation`.
            out: a .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output.
            columns: the column that holds each field, if that is not clear from the column names.
            top_k: the number of most likely objects to list.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            None. The results are written in chunks, as they are computed.

        Example:
            `probe.predict_file("people.csv", "birthplaces.csv", top_k=3)`
        """
        check_count("top_k", top_k, 1, 1000)
        data = self._open(X, None, False, columns, "test")
        self._write(self._ranker(), Writer(out, data, Ranking(), overwrite), self._top(data, top_k))

    def evaluate(
        self, X: Any, y: Any = None, *, columns: Columns | None = None, cutoffs: Sequence[int] = (1, 10, 100)
    ) -> dict[str, Any]:
        """Compute the precision at k on known facts.

        When an object is ranked, the other true objects of the same subject and relation are ignored.

        Args:
            X: the facts, each with a `subject` and optionally a `relation`.
            y: the object of each fact. By default, the objects are read from a column of `X`.
            columns: the columns of the subject, relation and object, if they are not clear from their names.
            cutoffs: the values of k.

        Returns:
            A dictionary with the scores `per_relation`, and their means over the relations as `p_at_1` and so on.
            `left_out` counts the facts that were skipped because their object is not one word of the vocabulary.

        Example:
            `probe.evaluate("facts.jsonl")["p_at_1"]`
        """
        ranker, data, ranks = self._ranker(), self._open(X, y, True, columns, "test"), dict[str, list[int]]()
        usable = self._usable(ranker, data)
        with progress_bar(self.verbose, "Probing", len(usable), "fact") as bar:
            for relation, items in self._by_relation(ranker, data, usable).items():
                true: dict[str, list[Any]] = {}
                for item in items:
                    true.setdefault(item.fields["subject"], []).append(ranker.column(str(item.label)))
                scored = ranker.ranked(self._prompts_key(ranker, relation), list(true), bar.update)
                for objects, scores in zip(true.values(), scored, strict=True):
                    rivals = np.delete(scores, objects)
                    ranks.setdefault(relation, []).extend(1 + int((rivals >= scores[at]).sum()) for at in objects)
        return precision_at(ranks, cutoffs) | {"left_out": data.size - len(usable)}

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        return [*(name for names in COLUMN_NAMES.values() for name in names), *super().expected_names(columns)]

    def _fields(self) -> Sequence[str]:
        return ("subject",)

    def _new_ranker(self, labelled: bool) -> FactRanker:
        options, prompts = self._options(template=None), read_prompts(self.template)
        for name in given_options(options, _NOT_TAKEN):
            raise JaxpromptError(f"A probe trains no weights and ranks the whole vocabulary. Leave out {name}.")
        method = compose(options.method or ("ensemble:rule=learned,form=mixture" if labelled else "ensemble"))
        settings = method.find(EnsembleRule)
        if settings is None or method.parts != (Cloze(), settings) or settings.rule not in _RULES:
            raise JaxpromptError(f"A probe's method must be ensemble:rule=RULE, with RULE among {', '.join(_RULES)}.")
        if not any(prompts.values()):
            raise JaxpromptError("The option template contains no templates. Give at least one.")
        if ANY_RELATION in prompts and len(prompts) > 1:
            raise JaxpromptError("Some templates name their relation and some do not. Add a column 'relation' to all.")
        settings = settings.settled(FitContext(labelled, True, False))
        templates = [parse_template(text) for texts in prompts.values() for text in texts]
        for template in (parsed for parsed in templates if parsed.fields != ("subject",) or parsed.soft):
            raise JaxpromptError(f"The template {template.text!r} may have only {{subject}} and {{mask}}.")
        source, max_length = planning.find_backbone(options)
        task = Task(compose([settings]), templates[0], (), None, max_length, int(options.seed))
        (ranker := FactRanker(source, task, prompts)).place(options)
        return ranker

    def _ranker(self) -> FactRanker:
        if (ranker := getattr(self, "predictor_", None)) is None:
            ranker = self._untrained(self.get_params(deep=False), lambda: self._new_ranker(labelled=False))
        self._bring_up_to_date(ranker)
        return ranker

    def _to_save(self) -> Predictor:
        return self._ranker()

    def _options_to_save(self) -> dict[str, Any]:
        return super()._options_to_save() | {"template": self._ranker().prompts}

    def _open(self, source: Any, labels: Any, labelled: bool, columns: Columns | None, split: str) -> Facts:
        table, remembered = (
            read(source, expect=self.expected_names(columns), split=split),
            getattr(self, "columns_", {}),
        )
        return self._announced(Facts(table, labelled=labelled, labels=labels, columns=columns, remembered=remembered))

    def _usable(self, ranker: FactRanker, data: Facts) -> list[Item]:
        """Return the facts whose object is a single word of the model's vocabulary."""
        usable = [item for item in data.items() if ranker.column(str(item.label)) is not None]
        if not usable:
            raise JaxpromptError(f"No object in {data.table.name} is one word of this model's vocabulary.")
        say(
            self.verbose and len(usable) < data.size,
            f"Left out {data.size - len(usable):,} facts whose object is not one word of this model's vocabulary.",
        )
        return usable

    def _by_relation(self, ranker: FactRanker, data: Facts, items: Sequence[Item]) -> dict[str, list[Item]]:
        groups: dict[str, list[Item]] = {}
        only = next(iter(ranker.prompts)) if len(ranker.prompts) == 1 else None
        for item in items:
            relation = item.fields.get("relation", "").strip() or only
            if relation is None:
                raise data.table.fault(item.number, "the templates cover several relations. Add a column 'relation'.")
            if relation not in ranker.prompts and (only != ANY_RELATION or set(groups) - {relation}):
                cure = "Add one for each relation." if only == ANY_RELATION else suggest(relation, ranker.prompts)
                raise data.table.fault(item.number, f"the relation {relation!r} has no template. {cure}")
            groups.setdefault(str(relation), []).append(item)
        return groups

    @staticmethod
    def _prompts_key(ranker: FactRanker, relation: str) -> str:
        """Return the key of a relation's templates. Templates that name no relation apply to any one relation."""
        return relation if relation in ranker.prompts else ANY_RELATION

    def _top(self, data: Facts, count: int) -> Iterator[list[tuple[Item, dict[str, float]]]]:
        """Yield chunks of rows, each row with its `count` most likely objects and their probabilities."""
        ranker = self._ranker()
        words = list(ranker.candidates)
        with progress_bar(self.verbose, "Probing", data.size, "fact") as bar:
            for items in data.chunks():
                found = {}
                for relation, facts in self._by_relation(ranker, data, items).items():
                    scored = ranker.ranked(self._prompts_key(ranker, relation), _subjects(facts), bar.update)
                    for item, scores in zip(facts, scored, strict=True):
                        best = np.argsort(-scores)[:count].tolist()
                        found[id(item)] = {words[at]: float(np.exp(scores[at])) for at in best}
                yield [(item, found[id(item)]) for item in items]


def _subjects(items: Sequence[Item]) -> list[str]:
    return [item.fields["subject"] for item in items]
