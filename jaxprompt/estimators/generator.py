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
    """A text generator made from a generative language model and one or more templates.

    It can generate and score text zero-shot, without `fit`. It accepts the same sources of data as `PromptClassifier`,
    with a `target` instead of a label. A target may be a list of references.

    Args:
        model: a generative model's Hugging Face name or folder.
        template: the prompt template, or a list of templates.
        **options: the other fields of `jaxprompt.options.Options`, and the decoding options of `Writing`.

    Returns:
        An unfitted generator.

    Example:
        `PromptGenerator().fit(articles, summaries).generate(new_articles)`
    """

    _kind = "generator"

    def fit(
        self, X: Any, y: Any = None, *, dev: Any = None, unlabeled: Any = None, columns: Columns | None = None
    ) -> Self:
        """Fine-tune the generator, always starting from the pretrained backbone.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            y: the target of each row. By default, the targets are read from a column of `X`. If a target is a list,
                each reference becomes one training example.
            dev: `(texts, targets)`, or rows with a target column. The checkpoint with the lowest loss on them is kept.
            unlabeled: inputs without targets, for the method "genpet".
            columns: the column that holds each field and the target, if that is not clear from the column names.

        Returns:
            This generator, fitted.

        Example:
            `generator.fit(["name[Aromi], area[riverside]"], ["Aromi is by the river."])`
        """
        if X is None:
            raise JaxpromptError("A generator needs rows with targets to fit. To generate zero-shot, do not fit it.")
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
        """Generate a text for each row. `predict` is another name for this method.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            A list with one generated text for each row.

        Example:
            `generator.generate(["name[Aromi], area[riverside]"])`
        """
        if is_empty(X):
            return []
        return [text for chunk in self._written(self._open_new(X, columns)) for _, text in chunk]

    predict = generate

    def generate_file(
        self, X: Any, out: PathLike | None = None, *, columns: Columns | None = None, overwrite: bool = False
    ) -> None:
        """Write each row of `X` to a file, with its generated text in the column `generation`.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            out: a .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output.
            columns: the column that holds each field, if that is not clear from the column names.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            None. The results are written in chunks, as they are computed.

        Example:
            `generator.generate_file("articles.csv", "summaries.csv")`
        """
        data = self._open_new(X, columns)
        self._write(self._generator(), Writer(out, data, Results("generation", ""), overwrite), self._written(data))

    def evaluate(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> dict[str, Any]:
        """Generate a text for each distinct input, and compare it with the targets by ROUGE.

        Args:
            X: the input rows. The targets of rows with the same input count as several references for that input.
            y: the target of each row. By default, the targets are read from a column of `X`.
            columns: the column that holds each field and the target, if that is not clear from the column names.

        Returns:
            A dictionary of the mean `rouge1`, `rouge2` and `rougeL`, and `n`, the number of distinct inputs.

        Example:
            `generator.evaluate("test.csv")["rougeL"]`
        """
        data, references = self._open_new(X, columns, y, wanted=True), dict[tuple[str, ...], list[str]]()
        for item in data.items():
            references.setdefault(tuple(item.fields.values()), []).extend(item.label)
        rows = [dict(zip(data.fields, key, strict=True)) for key in references]
        with generation.writing(self._generator(), self._writing_options(), len(rows)) as write:
            scores = list(map(rouge, write(rows), references.values()))
        return {"n": len(scores)} | {
            name: float(np.mean([row_scores[name] for row_scores in scores])) for name in scores[0]
        }

    def score(self, X: Any, y: Any = None, *, columns: Columns | None = None, **settings: Any) -> np.ndarray:
        """Compute each row's BARTScore: the mean log-probability of the target's tokens, averaged over the templates.

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            y: the target of each row. By default, the targets are read from a column of `X`.
            columns: the column that holds each field and the target, if that is not clear from the column names.
            **settings: the fields of `jaxprompt.options.Scoring`, such as `direction`.

        Returns:
            An array with one score for each row. Higher is better.

        Example:
            `generator.score(articles, summaries, direction="both")`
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
        """Write each row of `X` to a file, with its BARTScore in the column `bartscore`.

        Args:
            X: the input rows, with a target column.
            out: a .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output.
            columns: the column that holds each field and the target, if that is not clear from the column names.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.
            **settings: the fields of `jaxprompt.options.Scoring`, such as `direction`.

        Returns:
            None. The results are written in chunks, as they are computed.

        Example:
            `generator.score_file("summaries.csv", "scores.csv")`
        """
        data = self._open_new(X, columns, wanted=True)
        self._write(
            self._generator(),
            Writer(out, data, Results("bartscore", 0.0), overwrite),
            self._scored(data, settings_of(Scoring, settings)),
        )

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        return [*super().expected_names(columns), *names.SOURCES, *names.TARGETS]

    def _generator(self) -> TextGenerator:
        """Return the fitted generator, or else a zero-shot generator, which is cached until the options change."""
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
        """Return the options to save, with the current decoding options, since those can be changed after `fit`."""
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
        for item in data:  # check every length first, so that a text that is too long fails before any work
            total += each_pair * len(item.label)
            _require_room(generator, data, item, settings.direction)
        with progress_bar(self.verbose, "Scoring", total, "prompt") as bar:
            for items in data.chunks():
                coverage.add([item.fields for item in items])
                pairs, counts = _pairs(items), [len(item.label) for item in items]
                scores = bartscore(generator, pairs, settings.direction, settings.phrases, bar.update)
                each = np.split(scores, np.cumsum(counts)[:-1])
                yield [
                    (item, float(getattr(row_scores, settings.references)()))
                    for item, row_scores in zip(items, each, strict=True)
                ]
        coverage.report(self.verbose)


def _require_room(generator: TextGenerator, data: TextPairs, item: Item, direction: str) -> None:
    """Raise an error that names the row if a text to be scored is too long for the model."""
    scored = [*item.label * (direction != "backward"), *[*item.fields.values()] * (direction != "forward")]
    # A token is at least a byte, so only long texts need tokenising.
    long = [text for text in scored if 2 * len(text.encode(errors="replace")) > generator.source.config.max_length]
    try:
        for template_encoder in generator.template_encoders if long else ():
            template_encoder.answered([item.fields] * len(long), long)
    except JaxpromptError as error:
        raise data.table.fault(item.number, str(error)) from None


def _pairs(items: Sequence[Item]) -> Pairs:
    """Return one (input, target) pair for each reference of each row."""
    return Pairs([item.fields for item in items for _ in item.label], [text for item in items for text in item.label])
