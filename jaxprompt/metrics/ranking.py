"""Precision at k, for fact probing."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any


def precision_at(ranks: Mapping[str, Sequence[int]], cutoffs: Sequence[int]) -> dict[str, Any]:
    """Return the precision at each of `cutoffs`, per relation and averaged over relations with equal weights.

    `ranks` maps each relation to the rank of the correct answer for each of its facts, counted from 1.

    >>> round(precision_at({"a": [1], "b": [1, 2, 3]}, [1])["p_at_1"], 6)
    0.666667
    """
    keys = {f"p_at_{k}": k for k in cutoffs}
    each = {
        relation: {key: sum(rank <= k for rank in fact_ranks) / len(fact_ranks) for key, k in keys.items()}
        | {"n": len(fact_ranks)}
        for relation, fact_ranks in ranks.items()
    }
    return {
        "n": sum(map(len, ranks.values())),
        **{key: mean(scores[key] for scores in each.values()) for key in keys},
        "per_relation": each,
    }
