"""Precision at k, for fact probing."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any


def precision_at(ranks: Mapping[str, Sequence[int]], cutoffs: Sequence[int]) -> dict[str, Any]:
    """From each relation's ranks, counted from 1. Every relation counts equally.

    >>> round(precision_at({"a": [1], "b": [1, 2, 3]}, [1])["p_at_1"], 6)
    0.666667
    """
    keys = {f"p_at_{k}": k for k in cutoffs}
    each = {
        relation: {key: sum(rank <= k for rank in own) / len(own) for key, k in keys.items()} | {"n": len(own)}
        for relation, own in ranks.items()
    }
    return {
        "n": sum(map(len, ranks.values())),
        **{key: mean(own[key] for own in each.values()) for key in keys},
        "per_relation": each,
    }
