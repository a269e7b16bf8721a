"""The few-shot text generator."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, Self

import numpy as np

from jaxprompt.data import names, read
from jaxprompt.data.results import Results
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.targets import TextPairs
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.base import Estimator, PathLike, is_empty, settings_of, split_dev
from jaxprompt.methods.core.composition import compose
from jaxprompt.metrics.rouge import rouge
from jaxprompt.options import GeneratorOptions, Scoring, Writing, check_writing
from jaxprompt.predictors.bartscore import bartscore
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.coverage import Coverage, check_training_rows
from jaxprompt.predictors.text_generator import Pairs, TextGenerator
from jaxprompt.progress import progress_bar
from jaxprompt.strategies import generation, planning
from jaxprompt.strategies.genpet import GenPet
from jaxprompt.strategies.runtime import Runtime


class PromptGenerator(GeneratorOptions, Estimator):
    """A generative model under one or more templates. `Options` and `Writing` describe its parameters.

    It writes and scores at once, zero-shot. It takes data as `PromptClassifier` does, with a `target` in place of
    a label. A target may be a list of references.
    """

    _kind = "generator"

    def fit(
        self, X: Any, y: Any = None, *, dev: Any = None, unlabeled: Any = None, columns: Columns | None = None
    ) -> Self:
        """Train from the backbone. Without `y`, the targets are a column of `X`. Each reference is an example.

        `dev` is `(texts, targets)`, or data with a target column. The checkpoint of lowest loss on it is kept.
        `unlabeled` inputs are for the method "genpet".
        """
        if X is None:
            raise JaxpromptError("A generator is fitted on rows with targets. With none, it needs no fit.")
        generator = generation.new_generator(self._options())
        data = self._open(X, generator, True, y, columns, {}, "train")
        for item in (items := data.items()):
            _require_room(generator, data, item, "forward")
        check_training_rows(self.verbose, generator, [item.fields for item in items])
        known, checking, pool = data.column_names(), None, None
        if dev is not None:
            dev_X, dev_y = split_dev(dev)
            checking = _pairs(self._open(dev_X, generator, True, dev_y, columns, known, "validation").items())
        if unlabeled is not None:
            pool = [
                item.fields for item in self._open(unlabeled, generator, False, None, columns, known, "train").items()
            ]
        runtime, genpet = Runtime(self._options()), compose(self.method).find(GenPet)
        if (pool is None) != (genpet is None):
            raise JaxpromptError("The method 'genpet' needs unlabelled inputs, and no other method takes them.")
        check_writing(self._writing_options())
        generation.tune(generator, runtime, _pairs(items), checking)
        kept, student = generator, {}
        if genpet and pool is not None:
            kept = genpet.distil(generator, _pairs(items), checking, pool, self._writing_options(), runtime)
            student = {"template": generator.templates[0].text}
        return self._fitted(kept, self.get_params(deep=False) | student, known)

    def generate(self, X: Any, *, columns: Columns | None = None) -> list[str]:
        """A text for each row."""
        if is_empty(X):
            return []
        return [text for chunk in self._written(self._open_new(X, columns)) for _, text in chunk]

    predict = generate

    def generate_file(
        self, X: Any, out: PathLike | None = None, *, columns: Columns | None = None, overwrite: bool = False
    ) -> None:
        """Stream each row of `X` with its `generation` to `out`, or as JSON Lines to standard output."""
        data = self._open_new(X, columns)
        self._write(self._generator(), Writer(out, data, Results("generation", ""), overwrite), self._written(data))

    def evaluate(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> dict[str, Any]:
        """Mean ROUGE over the `n` distinct inputs. Rows with one input are several references for it."""
        data, references = self._open_new(X, columns, y, wanted=True), dict[tuple[str, ...], list[str]]()
        for item in data.items():
            references.setdefault(tuple(item.fields.values()), []).extend(item.label)
        rows = [dict(zip(data.fields, key, strict=True)) for key in references]
        with generation.writing(self._generator(), self._writing_options(), len(rows)) as write:
            scores = list(map(rouge, write(rows), references.values()))
        return {"n": len(scores)} | {name: float(np.mean([own[name] for own in scores])) for name in scores[0]}

    def score(self, X: Any, y: Any = None, *, columns: Columns | None = None, **settings: Any) -> np.ndarray:
        """Each row's BARTScore: its target's mean token log-probability, averaged over the templates.

        `settings` are those of `jaxprompt.options.Scoring`.
        """
        if is_empty(X):
            return np.zeros(0)
        chunks = self._scored(self._open_new(X, columns, y, wanted=True), settings_of(Scoring, settings))
        return np.array([value for chunk in chunks for _, value in chunk])

    def score_file(
        self,
        X: Any,
        out: PathLike | None = None,
        *,
        columns: Columns | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> None:
        """Stream each row of `X` with its `bartscore` to `out`, or as JSON Lines to standard output."""
        data = self._open_new(X, columns, wanted=True)
        self._write(
            self._generator(),
            Writer(out, data, Results("bartscore", 0.0), overwrite),
            self._scored(data, settings_of(Scoring, settings)),
        )

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        """The column names that mark a file's header, for the `expect` of `jaxprompt.data.read`."""
        return [*super().expected_names(columns), *names.SOURCES, *names.TARGETS]

    def _generator(self) -> TextGenerator:
        """The trained one, or else a zero-shot one, which is kept until the options change."""
        options = self._options(seed=0, verbose=False)

        def zero_shot() -> TextGenerator:
            generator = generation.new_generator(options)
            if genpet := compose(options.method).algorithm:
                genpet.require(False, "unlabelled texts are needed. Fit it with --unlabeled (in Python, unlabeled=)")
            planning.require_zero_shot(options, unlabelled=False)
            return generator

        generator = getattr(self, "predictor_", None) or self._untrained(vars(options), zero_shot)
        self._bring_up_to_date(generator)
        return generator

    def _writing_options(self) -> GeneratorOptions:
        return GeneratorOptions(**self.get_params(deep=False))

    def _options_to_save(self) -> dict[str, Any]:
        """The way of writing can change after a fit."""
        return super()._options_to_save() | {field.name: getattr(self, field.name) for field in fields(Writing)}

    def _to_save(self) -> Predictor:
        return self._generator()

    def _open(
        self,
        source: Any,
        generator: TextGenerator,
        wanted: bool,
        targets: Any,
        columns: Columns | None,
        remembered: Columns,
        split: str,
    ) -> TextPairs:
        table = read(source, expect=self.expected_names(columns), split=split)
        return self._announced(TextPairs(table, generator.fields, wanted, targets, columns or {}, remembered))

    def _open_new(self, source: Any, columns: Columns | None, targets: Any = None, wanted: bool = False) -> TextPairs:
        return self._open(source, self._generator(), wanted, targets, columns, getattr(self, "columns_", {}), "test")

    def _written(self, data: TextPairs) -> Iterator[list[tuple[Item, str]]]:
        with generation.writing(self._generator(), self._writing_options(), data.size) as write:
            for items in data.chunks():
                yield list(zip(items, write([item.fields for item in items]), strict=True))

    def _scored(self, data: TextPairs, settings: Scoring) -> Iterator[list[tuple[Item, float]]]:
        generator = self._generator()
        each_pair = (
            len(generator.template_encoders) * (len(settings.phrases) or 1) * (2 if settings.direction == "both" else 1)
        )
        total, coverage = 0, Coverage(generator)
        for item in data:  # so that a text which is too long costs no work
            total += each_pair * len(item.label)
            _require_room(generator, data, item, settings.direction)
        with progress_bar(self.verbose, "Scoring", total, "prompt") as bar:
            for items in data.chunks():
                coverage.add([item.fields for item in items])
                pairs, counts = _pairs(items), [len(item.label) for item in items]
                scores = bartscore(generator, pairs, settings.direction, settings.phrases, bar.update)
                each = np.split(scores, np.cumsum(counts)[:-1])
                yield [
                    (item, float(getattr(own, settings.references)())) for item, own in zip(items, each, strict=True)
                ]
        coverage.report(self.verbose)


def _require_room(generator: TextGenerator, data: TextPairs, item: Item, direction: str) -> None:
    scored = [*item.label * (direction != "backward"), *[*item.fields.values()] * (direction != "forward")]
    # A token is at least a byte, so only long texts need tokenising.
    long = [text for text in scored if 2 * len(text.encode(errors="replace")) > generator.source.config.max_length]
    try:
        for template_encoder in generator.template_encoders if long else ():
            template_encoder.answered([item.fields] * len(long), long)
    except JaxpromptError as error:
        raise data.table.fault(item.number, str(error)) from None


def _pairs(items: Sequence[Item]) -> Pairs:
    return Pairs([item.fields for item in items for _ in item.label], [text for item in items for text in item.label])
