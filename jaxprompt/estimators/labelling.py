"""The work behind `suggest` and `review`, which help a person to label rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxprompt.data import Dataset, names
from jaxprompt.data.labels import Label, text_key
from jaxprompt.data.results import NamedResults
from jaxprompt.data.schema.columns import LABEL
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.joining import Joined
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.data.table import Table, is_blank
from jaxprompt.data.writing import Writer
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.base import PathLike
from jaxprompt.estimators.deciding import decision, score_chunks
from jaxprompt.estimators.reading import Given, as_training_data, open_training_rows
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import row_text
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.record import TrainingRecord, checksums
from jaxprompt.predictors.stacked.text_parts import ngram_features
from jaxprompt.progress import say
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto.reviewing import confused_pairs, find_doubts
from jaxprompt.strategies.auto.strategy import Auto, choose_candidate
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.suggesting import Pool, choose_rows

if TYPE_CHECKING:
    import pandas

MOST_SUGGESTED = 2000
_NGRAMS = 512  # a model with no sentence encoder tells texts apart by their characters
_EXCERPT, _PAIRS_SHOWN = 200, 10


class Review(NamedTuple):
    """The result of `PromptClassifier.review`."""

    rows: "pandas.DataFrame"
    """The labelled rows, with the likeliest mistakes first."""
    confused: "pandas.DataFrame"
    """The pairs of classes (`first`, `second`) that are taken for each other, with their `mistakes` and `share`."""


def suggestion_columns(classes: Sequence[Label], sets: SetRule | None) -> NamedResults:
    labels = [list(classes)] if sets else classes
    return NamedResults({LABEL: labels, "prediction": labels, "confidence": [1.0], "novelty": [1.0]})


def suggest(
    model: Predictor, data: Dataset, size: int, trained_on: Mapping[str, str], verbose: bool
) -> list[tuple[Item, dict[str, Any]]]:
    """Return the rows of `data` to label next, with their results. `trained_on` has the model's column names."""
    classes, sets = model.task.classes, model.task.sets
    record = model.labelled or TrainingRecord.of(len(classes), None, None)
    label_names = {LABEL, names.plain(trained_on.get(LABEL, LABEL))}
    labels_at = [at for at, name in enumerate(data.table.columns) if names.plain(name) in label_names]

    def unlabelled() -> Iterator[list[Item]]:
        for chunk in data.chunks():
            is_new = ~np.isin(checksums(item.fields for item in chunk), record.checksums)
            if items := [
                item
                for item in compress(chunk, is_new)
                if all(is_blank(item.cells[at]) for at in labels_at) and not all(map(is_blank, item.fields.values()))
            ]:
                yield items

    def pools() -> Iterator[Pool]:
        for scored in score_chunks(model, unlabelled(), data.size, verbose):
            rows, found = [item.fields for item in scored.items], scored.outputs.embeddings
            found = np.stack([ngram_features(row, _NGRAMS) for row in rows]) if found is None else found
            kept = np.fromiter(zip(scored.items, scored.novelty(sets).tolist(), strict=True), object, len(rows))
            yield Pool(kept, checksums(rows), scored.probabilities, found)

    if (chosen := choose_rows(pools(), record.counts, size, sets is None)) is None:
        raise JaxpromptError(
            f"Every row of {data.table.name} is blank, has a label, or is one that the model was fitted on. "
            "Give a pool of new texts, with no labels."
        )
    say(verbose and len(chosen.rows) < size, f"Only {len(chosen.rows):,} different rows are left to label.")
    return [
        (
            item,
            {LABEL: None, "prediction": decision(shares, classes, sets), "confidence": max(shares), "novelty": novelty},
        )
        for (item, novelty), shares in zip(chosen.rows, chosen.probabilities.tolist(), strict=True)
    ]


def review(options: Options, given: Given, out: PathLike | None, most: int | None, overwrite: bool) -> Review:
    """Rank the labelled rows by doubt, write the first `most` of them to any `out`, and return them."""
    import pandas

    if given.kind != "classifier":
        raise JaxpromptError("Only a text classifier can review labels.")
    if (auto := compose(options.method or Auto()).find(Auto)) is None:
        raise JaxpromptError("review uses the method 'auto'. Leave out the method and any training options.")
    opened, _, columns = open_training_rows(options, given, prompting.given_fields(options), auto.several_labels)
    data = as_training_data(options, given, opened, auto.several_labels, columns)
    assert data.train is not None
    classes, sets, items = data.classes, data.sets, opened.items()
    if len({row_text(item.fields) for item in items}) <= len(opened.classes()):
        raise JaxpromptError("review predicts each row from the others, so it needs several rows of a class.")
    labels = [list(classes)] if sets else classes
    examples = {"row": [1], "prediction": labels, "confidence": [1.0], "label_probability": [1.0], "nearest": ["a"]}
    examples = ({} if given.y is None else {LABEL: labels}) | examples  # labels that were passed apart are no column
    examples = ({"input_file": ["a"]} if isinstance(opened.table, Joined) else {}) | examples
    writer = Writer(out, opened, NamedResults(examples), overwrite, every_row=most is None)

    choice = choose_candidate(auto, data, Runtime(options))
    doubts = find_doubts(choice, data.train.rows, options.seed)

    def result(at: int) -> dict[str, Any]:
        shares, own = doubts.probabilities[at], data.train.labels[at]  # type: ignore[union-attr]
        return {
            LABEL: list(items[at].label) if sets else items[at].label,
            **dict(zip(("input_file", "row"), opened.table.origin(items[at].number), strict=True)),
            "prediction": decision(shares.tolist(), classes, sets),
            "confidence": float(shares.max()),
            "label_probability": float(np.where(own, shares, 1 - shares).min() if sets else shares[own]),
            "nearest": "\n".join(_describe(opened.table, items[near]) for near in doubts.neighbours[at]),
        }

    # In `fit`, a later file replaces every earlier copy of a text, so a text is listed with all its copies.
    order = np.argsort(doubts.margins, kind="stable").tolist()
    listed = {text_key(items[at].fields) for at in order[:most]}
    ranked = [(items[at], result(at)) for at in order if text_key(items[at].fields) in listed]
    pairs = [] if sets else confused_pairs(data.train.labels, doubts.probabilities)
    confused = [(classes[first], classes[second], *figures) for first, second, *figures in pairs]
    if out is not None and choice.best.readings[0].reader.placement.writes_files:
        writer.write_selection(ranked)
    say(options.verbose, _summary(int((doubts.margins < 0).sum()), len(items), confused))
    table = pandas.DataFrame(confused, columns=["first", "second", "mistakes", "share"])
    return Review(writer.frame([ranked], given.X), table)


def _describe(table: Table, item: Item) -> str:
    name, row = table.origin(item.number)
    place = f"{name}, " * (name != table.name) + f"row {row}"
    label = ", ".join(map(str, item.label)) if isinstance(item.label, tuple) else item.label
    return f"{place} ({label}): {' '.join(row_text(item.fields)[:_EXCERPT].split())}"


def _summary(disagreements: int, rows: int, confused: Sequence[tuple[Any, ...]]) -> str:
    lines = [f"The model disagrees with {disagreements:,} of {rows:,} labels."]
    lines += ["It cannot tell these classes apart. Check their labels, or merge them:"] * bool(confused)
    return "\n".join(
        lines
        + [
            f"  {first!r} and {second!r}: {mistakes:,} rows ({share:.0%}) are taken for the other class"
            for first, second, mistakes, share in confused[:_PAIRS_SHOWN]
        ]
    )
