"""The probe for facts that a masked language model knows."""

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
    """Completes facts with a frozen model. docs/facts.md describes its templates and rules."""

    _kind = "probe"

    def fit(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> Self:
        """Weigh each relation's prompts on known facts. The model itself is not trained."""
        ranker, data = self._new_ranker(labelled=True), self._open(X, y, True, columns, "train")
        usable = self._usable(ranker, data)
        with progress_bar(self.verbose, "Probing", len(usable), "fact") as bar:
            for relation, items in self._by_relation(ranker, data, usable).items() if ranker.settings.learns else ():
                objects: Any = [ranker.column(str(item.label)) for item in items]
                ranker.weigh(self._prompts_key(ranker, relation), _subjects(items), objects, bar.update)
        return self._fitted(ranker, self.get_params(deep=False), data.column_names())

    @property
    def weights_(self) -> dict[str, dict[str, float]]:
        """By relation, each template's weight."""
        ranker = self._ranker()
        return {
            name: dict(zip(own, ranker.weights(name).tolist(), strict=True)) for name, own in ranker.prompts.items()
        }

    def predict(self, X: Any, *, columns: Columns | None = None) -> list[str]:
        """Each row's likeliest object."""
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
        """Stream each row of `X` with its `prediction`, and the `top_k` likeliest objects, to `out`."""
        check_count("top_k", top_k, 1, 1000)
        data = self._open(X, None, False, columns, "test")
        self._write(self._ranker(), Writer(out, data, Ranking(), overwrite), self._top(data, top_k))

    def evaluate(
        self, X: Any, y: Any = None, *, columns: Columns | None = None, cutoffs: Sequence[int] = (1, 10, 100)
    ) -> dict[str, Any]:
        """P@k for each relation, and its mean over them. A subject's other true objects do not count against it."""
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
            raise JaxpromptError(f"A probe's method is ensemble:rule=RULE, with one of {', '.join(_RULES)}.")
        if not any(prompts.values()):
            raise JaxpromptError("There are no templates in what was given as template.")
        if ANY_RELATION in prompts and len(prompts) > 1:
            raise JaxpromptError("Some templates name their relation and some do not. Add a column 'relation' to all.")
        settings = settings.settled(FitContext(labelled, True, False))
        templates = [parse_template(text) for own in prompts.values() for text in own]
        for template in (own for own in templates if own.fields != ("subject",) or own.soft):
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
                raise data.table.fault(item.number, "the templates are of several relations. Add a column 'relation'.")
            if relation not in ranker.prompts and (only != ANY_RELATION or set(groups) - {relation}):
                cure = "Give each relation its own." if only == ANY_RELATION else suggest(relation, ranker.prompts)
                raise data.table.fault(item.number, f"the relation {relation!r} has no template. {cure}")
            groups.setdefault(str(relation), []).append(item)
        return groups

    @staticmethod
    def _prompts_key(ranker: FactRanker, relation: str) -> str:
        """Templates that name no relation serve a file that has only one."""
        return relation if relation in ranker.prompts else ANY_RELATION

    def _top(self, data: Facts, count: int) -> Iterator[list[tuple[Item, dict[str, float]]]]:
        ranker = self._ranker()
        words = list(ranker.candidates)
        with progress_bar(self.verbose, "Probing", data.size, "fact") as bar:
            for items in data.chunks():
                found = {}
                for relation, own in self._by_relation(ranker, data, items).items():
                    scored = ranker.ranked(self._prompts_key(ranker, relation), _subjects(own), bar.update)
                    for item, scores in zip(own, scored, strict=True):
                        best = np.argsort(-scores)[:count].tolist()
                        found[id(item)] = {words[at]: float(np.exp(scores[at])) for at in best}
                yield [(item, found[id(item)]) for item in items]


def _subjects(items: Sequence[Item]) -> list[str]:
    return [item.fields["subject"] for item in items]
