"""Finding label words (Gao, Fisch and Chen 2021), from an untuned model's logits on the training rows."""

import numpy as np

SHORTLIST, _WIDE_SHORTLIST, _NEAREST = 100, 1000, 20
_CELLS = 4_000_000  # of the beam, times the shortlist, times the rows


def shortlists(logits: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """`[C, size]` the words of highest mean logit in each class, from `[N, V]`."""
    means = np.stack([logits[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    return np.argsort(-means, axis=1, kind="stable")[:, :size]


def near_shortlists(logits: np.ndarray, labels: np.ndarray, vectors: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Of longer shortlists, the words whose `[V, D]` vectors point most nearly as each class's `given` one does."""
    lists = shortlists(logits, labels, _WIDE_SHORTLIST)
    cosines = np.stack(
        [vectors[own] @ aim / np.linalg.norm(vectors[own], axis=1) for own, aim in zip(lists, given, strict=True)]
    )
    return np.take_along_axis(lists, np.argsort(-cosines, axis=1, kind="stable")[:, :_NEAREST], axis=1)


def best_assignments(logits: np.ndarray, labels: np.ndarray, lists: np.ndarray, keep: int) -> list[tuple[int, ...]]:
    """One word from each class's list, all different, by accuracy and then by loss.

    There are too many combinations to try, so a beam takes the classes in turn, judged on the rows of those taken.
    """
    width, rows = max(keep, _CELLS // lists.shape[1] // len(labels)), len(labels)
    chosen = np.zeros((1, 0), int)
    own, rival, total = np.full((3, 1, rows), -np.inf, np.float32)
    for label, words in enumerate(lists):
        new, mine, judged = logits[:, words].T[None], labels == label, labels <= label
        own, rival = np.where(mine, new, own[:, None]), np.where(mine, rival[:, None], np.maximum(rival[:, None], new))
        total = np.logaddexp(total[:, None], new)
        wrong, loss = (own <= rival)[..., judged].sum(axis=2), (total - own)[..., judged].sum(axis=2)
        allowed = np.flatnonzero((chosen[:, None] != words[None, :, None]).all(axis=2))
        best = allowed[np.lexsort((loss.ravel()[allowed], wrong.ravel()[allowed]))[:width]]
        chosen = np.column_stack([chosen[best // len(words)], words[best % len(words)]])
        own, rival, total = (part.reshape(-1, rows)[best] for part in (own, rival, total))
    return list(map(tuple, chosen[:keep].tolist()))
