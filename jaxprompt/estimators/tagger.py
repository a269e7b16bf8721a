"""The few-shot named-entity tagger."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from jaxprompt.data import read
from jaxprompt.data.labels import spelling
from jaxprompt.data.results import Results
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.spans import TEXT_NAMES
from jaxprompt.data.schema.tagged import ENTITY_NAMES, Entity, Tagged
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.base import Estimator, NeedsTraining, PathLike, is_empty, split_dev
from jaxprompt.methods.core.composition import compose
from jaxprompt.metrics.spans import span_metrics
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.coverage import require_readable
from jaxprompt.predictors.span_tagger import Passage, Spans, SpanTagger
from jaxprompt.predictors.text_generator import Pairs
from jaxprompt.progress import progress_bar
from jaxprompt.prompts.class_names import type_words
from jaxprompt.strategies import generation
from jaxprompt.strategies.runtime import Runtime

TAGGER = "facebook/bart-base"


class EntityTagger(Estimator):
    """A named-entity tagger that prompts an encoder-decoder model. docs/ner.md describes the data formats.

    Args:
        model: an encoder-decoder model's Hugging Face name or folder. The default is facebook/bart-base.
        words: the words to use for each entity type in the prompts. By default, they come from the type's name.
        **options: other fields of `jaxprompt.options.Options`, except `template`.

    Returns:
        An unfitted tagger.

    Example:
        `EntityTagger().fit("train.conll").predict(["Ada left Rome."])`
    """

    _kind, _annotated = "ner", True
    predictor_: SpanTagger

    def fit(self, X: Any, y: Any = None, *, dev: Any = None, columns: Columns | None = None) -> Self:
        """Fine-tune the tagger on annotated sentences.

        Args:
            X: the sentences, as texts, lists of tokens, a table or a file name.
            y: the tags or entities of each sentence. By default, they are read from `X`.
            dev: `(sentences, tags)`, or annotated rows. The checkpoint with the lowest loss on them is kept.
            columns: the column that holds each field and the label, if that is not clear from the column names.

        Returns:
            This tagger, fitted.

        Example:
            `tagger.fit([["Ada", "left", "Rome"]], [["B-person", "O", "B-location"]])`
        """
        options = replace(self._options(), model=self.model or TAGGER, method=self.method or "spans")
        if options.template is not None:
            raise JaxpromptError("A tagger writes its own prompts. Leave out the template.")
        data = self._open(X, y, True, columns, {}, "train")
        if not (classes := data.classes()):
            raise JaxpromptError(f"{data.table.name} has no entities.")
        names = [" ".join(type_words(label)) for label in classes]
        sizes = (
            sum(start < entity.end and entity.start < end for start, end in data.words(item))
            for item in data
            for entity in item.label
        )
        longest = max(sizes)
        if spans := compose(options.method).find(Spans):
            options.method = [spans.covering(longest)]
        predictor = generation.new_answer_scorer(SpanTagger, Spans, options, ("text",), classes, names)

        def pairs(data: Tagged) -> Pairs:
            items = data.items()
            known = [[entity for entity in item.label if entity.label in classes] for item in items]
            return predictor.pairs([Passage(item.fields["text"], data.words(item)) for item in items], known)

        require_readable(predictor, [item.fields for item in data.items()])
        checking = (
            None
            if dev is None
            else pairs(self._open(*split_dev(dev), True, columns, data.column_names(), "validation"))
        )
        generation.tune(predictor, Runtime(options), pairs(data), checking)
        return self._fitted(predictor, vars(options), data.column_names())

    @property
    def classes_(self) -> list[str]:
        """The entity types that the tagger was trained on."""
        return list(map(spelling, self._predictor().task.classes))

    def predict(self, X: Any, *, columns: Columns | None = None) -> list[list[dict[str, Any]]]:
        """Find the entities in each sentence.

        Args:
            X: the sentences, as texts, lists of tokens, a table or a file name.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            A list of entities for each sentence. An entity is a dictionary of its `start` and `end` (character
            offsets), `text`, `label` and `probability`.

        Example:
            `tagger.predict(["Ada left Rome."])`
        """
        return [] if is_empty(X) else [found for chunk in self._found(self._open_new(X, columns)) for _, found in chunk]

    def predict_file(
        self, X: Any, out: PathLike | None = None, *, columns: Columns | None = None, overwrite: bool = False
    ) -> None:
        """Write each row of `X` to a file, with its entities in the column `prediction`.

        Args:
            X: the sentences, as texts, lists of tokens, a table or a file name.
            out: a .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output.
            columns: the column that holds each field, if that is not clear from the column names.
            overwrite: let `out` replace any file except the input. Otherwise only an unedited earlier output is
                replaced.

        Returns:
            None. The results are written in chunks, as they are computed.

        Example:
            `tagger.predict_file("news.txt", "entities.jsonl")`
        """
        data, results = self._open_new(X, columns), Results("prediction", [_described("a", Entity(0, 1, "a"), 1.0)])
        self._write(self._predictor(), Writer(out, data, results, overwrite), self._found(data))

    def evaluate(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> dict[str, Any]:
        """Evaluate the tagger on annotated sentences. As in seqeval, an entity's span and type must both be right.

        Args:
            X: the sentences, as texts, lists of tokens, a table or a file name.
            y: the true tags or entities of each sentence. By default, they are read from `X`.
            columns: the column that holds each field and the label, if that is not clear from the column names.

        Returns:
            A dictionary of the overall `precision`, `recall`, `f1` and `macro_f1`, and the scores of each entity type
            in `per_class`.

        Example:
            `tagger.evaluate("test.conll")["per_class"]`
        """
        return span_metrics(
            (item.label, [Entity(entity["start"], entity["end"], entity["label"]) for entity in found])
            for chunk in self._found(self._open_new(X, columns, y, labelled=True))
            for item, found in chunk
        )

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the entity-level F1 on annotated sentences.

        Args:
            X: the sentences, as texts, lists of tokens, a table or a file name.
            y: the true tags or entities of each sentence. By default, they are read from `X`.

        Returns:
            The micro-averaged F1, from 0 to 1.

        Example:
            `tagger.score("test.conll")`
        """
        return self.evaluate(X, y)["f1"]

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        return [*super().expected_names(columns), *TEXT_NAMES, *ENTITY_NAMES]

    def _predictor(self) -> SpanTagger:
        if not hasattr(self, "predictor_"):
            raise NeedsTraining("This tagger has not been trained. Fit it on some tagged sentences.")
        self._bring_up_to_date(self.predictor_)
        return self.predictor_

    def _to_save(self) -> Predictor:
        return self._predictor()

    def _open(
        self, source: Any, labels: Any, labelled: bool, columns: Columns | None, remembered: Columns, split: str
    ) -> Tagged:
        if isinstance(source, list | tuple) and all(isinstance(row, list | tuple) for row in source):
            source = [{"tokens": row} for row in source]
        table = read(source, expect=self.expected_names(columns), split=split, annotated=True)
        return self._announced(Tagged(table, labelled=labelled, labels=labels, columns=columns, remembered=remembered))

    def _open_new(self, source: Any, columns: Columns | None, labels: Any = None, labelled: bool = False) -> Tagged:
        self._predictor()
        return self._open(source, labels, labelled, columns, self.columns_, "test")

    def _found(self, data: Tagged) -> Iterator[list[tuple[Item, list[dict[str, Any]]]]]:
        with progress_bar(self.verbose, "Tagging", data.size, "sentence") as bar:
            for items in data.chunks():
                passages = [Passage(item.fields["text"], data.words(item)) for item in items]
                yield [
                    (item, [_described(item.fields["text"], *scored_entity) for scored_entity in found])
                    for item, found in zip(items, self._predictor().find(passages, bar.update), strict=True)
                ]


def _described(text: str, entity: Entity, probability: float) -> dict[str, Any]:
    return entity._asdict() | {"text": text[entity.start : entity.end], "probability": probability}
