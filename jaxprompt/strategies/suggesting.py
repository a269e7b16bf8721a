"""Active learning: choosing the unlabelled rows that are most worth labelling next."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_LEAST_SHORTLIST, _SHORTLIST_A_ROW = 4096, 4


class Pool(NamedTuple):
    """Some unlabelled rows, and what the model makes of them."""

    rows: np.ndarray
    """An object array of whatever the caller wants back for each chosen row."""
    checksums: np.ndarray
    probabilities: np.ndarray
    embeddings: np.ndarray

    def only(self, indices: np.ndarray) -> "Pool":
        return Pool(*(part[indices] for part in self))


def choose_rows(chunks: Iterable[Pool], counts: np.ndarray, size: int, exclusive: bool = True) -> Pool | None:
    """Return the `size` distinct rows that are most worth labelling, or None if there are no rows.

    `counts` has the number of labelled rows of each class. Only a shortlist is kept between chunks, so memory does not
    grow with the pool. `exclusive` is false for multi-label data.
    """
    kept = None
    for chunk in chunks:
        kept = chunk if kept is None else Pool(*map(np.concatenate, zip(kept, chunk, strict=True)))
        kept = kept.only(np.unique(kept.checksums, return_index=True)[1])
        # This is weighted sampling without replacement (Efraimidis and Spirakis 2006), with checksums as the noise.
        keys = np.log((kept.checksums + 0.5) / 2**32) / _worth(kept.probabilities, counts, exclusive)
        sample = np.argsort(-keys)[: max(_LEAST_SHORTLIST, _SHORTLIST_A_ROW * size)]
        kept = kept.only(np.union1d(sample, kept.probabilities[:, counts == 0].argmax(axis=0)))
    if kept is None:
        return None
    first = _for_empty_classes(kept.probabilities, counts, max(1, size // 4))
    others = np.setdiff1d(np.arange(len(kept.rows)), first)
    counts = counts + np.bincount(kept.probabilities[first].argmax(axis=1), minlength=len(counts))
    worth = _worth(kept.probabilities[others], counts, exclusive)
    return kept.only(np.concatenate([first, others[_varied(kept.embeddings[others], worth, size - len(first))]]))


def _worth(probabilities: np.ndarray, counts: np.ndarray, exclusive: bool) -> np.ndarray:
    """Return a weight for each row, which is high if the model is unsure, or if the row may be of a small class."""
    second, best = np.partition(probabilities, -2, axis=1)[:, -2:].T
    doubt = 1 - (best - second if exclusive else np.abs(2 * probabilities - 1).min(axis=1))
    return np.asarray(doubt * (probabilities @ (1 / (counts + 1))) + 1e-9)


def _for_empty_classes(probabilities: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """Return the likeliest row of each class that has no labelled rows, unless there are over `most` such classes.

    Rows that the model is already sure of teach it little, so many empty classes are left to the clustering.
    """
    empty = np.flatnonzero(counts == 0)
    return np.unique(probabilities[:, empty if len(empty) <= most else []].argmax(axis=0))


def _varied(embeddings: np.ndarray, worth: np.ndarray, size: int) -> np.ndarray:
    """Return the rows nearest to the centres of a weighted k-means clustering (Zhdanov 2019), worthiest first."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    if not 0 < size < len(embeddings):
        return np.argsort(-worth)[:size]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # different texts may embed alike
        clusters = KMeans(size, max_iter=20, random_state=0).fit(embeddings, sample_weight=worth)
    distances, chosen = clusters.transform(embeddings), []
    for cluster in np.argsort(-np.bincount(clusters.labels_, worth, size)):
        chosen.append(nearest := distances[:, cluster].argmin())
        distances[nearest] = np.inf
    return np.array(chosen)
