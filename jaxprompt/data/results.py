"""The columns that a model adds to each row. They are nested in JSON and Parquet, and flat in CSV and Excel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxprompt.data.labels import Label, spelling

ArrowType = Callable[[Sequence[Any]], Any]
"""A function that returns the Arrow type that can hold the given values."""


class Results:
    """The layout of results in an output file. This base class has one column, with values like `example`."""

    def __init__(self, name: str, example: Any) -> None:
        self.flat_names, self.reserved, self._example = [name], {name}, example

    def flat(self, result: Any) -> list[Any]:
        return [result]

    def nested(self, result: Any) -> dict[str, Any]:
        return {self.flat_names[0]: result}

    def arrow_fields(self, type_of: ArrowType) -> list[tuple[str, Any]]:
        return [(self.flat_names[0], type_of([self._example]))]


class NamedResults(Results):
    """Result columns whose values come as one dictionary for each row. `examples` has some values of each column."""

    def __init__(self, examples: Mapping[str, Sequence[Any]]) -> None:
        self.flat_names, self.reserved, self._examples = list(examples), set(examples), examples

    def flat(self, result: dict[str, Any]) -> list[Any]:
        return [result[name] for name in self.flat_names]

    def nested(self, result: dict[str, Any]) -> dict[str, Any]:
        return {name: result[name] for name in self.flat_names}

    def arrow_fields(self, type_of: ArrowType) -> list[tuple[str, Any]]:
        return [(name, type_of(values)) for name, values in self._examples.items()]


class Prediction(NamedTuple):
    label: Label | list[Label] | None
    """The predicted label, a list of labels for multi-label data, or None if the model abstained."""
    confidence: float
    novelty: float
    probabilities: list[float]
    top: list[Label]


class Predictions(Results):
    """The result columns of a classifier: prediction, confidence, novelty, best classes and probabilities."""

    def __init__(self, classes: Sequence[Label], top_k: int, sets: bool = False) -> None:
        self.sets = sets
        self.classes, self.top_k, self.reserved = classes, top_k, {"probabilities", "top"}
        self.names = [label if isinstance(label, str) else spelling(label) for label in classes]
        tops = (f"top_{rank + 1}" for rank in range(top_k))
        self.flat_names = [
            "prediction",
            "confidence",
            "novelty",
            *tops,
            *(f"probability_{name}" for name in self.names),
        ]

    def flat(self, result: Prediction) -> list[Any]:
        return [result.label, result.confidence, result.novelty, *result.top, *result.probabilities]

    def nested(self, result: Prediction) -> dict[str, Any]:
        found: dict[str, Any] = {"prediction": result.label, "confidence": result.confidence, "novelty": result.novelty}
        found["probabilities"] = dict(zip(self.names, result.probabilities, strict=True))
        return found | {"top": result.top} if self.top_k else found

    def arrow_fields(self, type_of: ArrowType) -> list[tuple[str, Any]]:
        import pyarrow as pa

        label, shares = type_of(self.classes), pa.struct([(name, pa.float64()) for name in self.names])
        fields = [("prediction", pa.list_(label) if self.sets else label), ("confidence", pa.float64())]
        fields += [("novelty", pa.float64()), ("probabilities", shares)]
        return fields + [("top", pa.list_(label))] * bool(self.top_k)


class Ranking(Results):
    """The result columns for an open set of answers. Each result maps answers to probabilities, best first."""

    def __init__(self) -> None:
        self.flat_names = ["prediction", "top", "probabilities"]
        self.reserved = set(self.flat_names)

    def flat(self, result: dict[str, float]) -> list[Any]:
        return [next(iter(result)), list(result), list(result.values())]

    def nested(self, result: dict[str, float]) -> dict[str, Any]:
        return dict(zip(self.flat_names, self.flat(result), strict=True))

    def arrow_fields(self, type_of: ArrowType) -> list[tuple[str, Any]]:
        return [(name, type_of([value])) for name, value in self.nested({"a": 1.0}).items()]
