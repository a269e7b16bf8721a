"""Precision, recall and F1 over whole named entities."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from jaxprompt.data.schema.tagged import Entity


def span_metrics(pairs: Iterable[tuple[Iterable[Entity], Iterable[Entity]]]) -> dict[str, Any]:
    """Return entity-level precision, recall and F1, given each sentence's true and predicted entities.

    A predicted entity is correct only if its start, its end and its type all match a true entity.
    """
    true, found, right, rows = Counter[str](), Counter[str](), Counter[str](), 0
    for gold, predicted in ((set(gold), set(predicted)) for gold, predicted in pairs):
        rows += 1
        for counter, entities in ((true, gold), (found, predicted), (right, gold & predicted)):
            counter.update(entity.label for entity in entities)

    def figures(hits: int, guesses: int, wanted: int) -> dict[str, float]:
        return {
            "precision": hits / (guesses or 1),
            "recall": hits / (wanted or 1),
            "f1": 2 * hits / (guesses + wanted or 1),
        }

    per_class = {
        name: figures(right[name], found[name], true[name]) | {"n": true[name]} for name in sorted(true | found)
    }
    macro = sum(scores["f1"] for scores in per_class.values()) / (len(per_class) or 1)
    return {"n": rows, **figures(right.total(), found.total(), true.total()), "macro_f1": macro, "per_class": per_class}
