"""Finding label words (Gao, Fisch and Chen 2021), from an untuned model's logits on the training rows."""

import numpy as np

SHORTLIST, _WIDE_SHORTLIST, _NEAREST = 100, 1000, 20
_CELLS = 4_000_000  # the budget for beam width * shortlist length * number of rows


def shortlists(logits: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Return the `[C, size]` indices of the words with the highest mean logit in each class. `logits` is `[N, V]`."""
    means = np.stack([logits[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    return np.argsort(-means, axis=1, kind="stable")[:, :size]


def near_shortlists(logits: np.ndarray, labels: np.ndarray, vectors: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return, from a longer shortlist for each class, the words most similar to the class's `given` vector.

    `vectors` has the `[V, D]` word embeddings, and the similarity is the cosine.
    """
    lists = shortlists(logits, labels, _WIDE_SHORTLIST)
    cosines = np.stack(
        [
            vectors[shortlist] @ aim / np.linalg.norm(vectors[shortlist], axis=1)
            for shortlist, aim in zip(lists, given, strict=True)
        ]
    )
    return np.take_along_axis(lists, np.argsort(-cosines, axis=1, kind="stable")[:, :_NEAREST], axis=1)


def best_assignments(logits: np.ndarray, labels: np.ndarray, lists: np.ndarray, keep: int) -> list[tuple[int, ...]]:
    """Return the best `keep` ways to give each class a different word from its list, by accuracy and then by loss.

    There are too many combinations to try them all. A beam search adds one class at a time, and scores each partial
    assignment on the rows of the classes added so far.
    """
    width, rows = max(keep, _CELLS // lists.shape[1] // len(labels)), len(labels)
    chosen = np.zeros((1, 0), int)
    gold, rival, total = np.full((3, 1, rows), -np.inf, np.float32)
    for label, words in enumerate(lists):
        new, in_class, judged = logits[:, words].T[None], labels == label, labels <= label
        gold, rival = (
            np.where(in_class, new, gold[:, None]),
            np.where(in_class, rival[:, None], np.maximum(rival[:, None], new)),
        )
        total = np.logaddexp(total[:, None], new)
        wrong, loss = (gold <= rival)[..., judged].sum(axis=2), (total - gold)[..., judged].sum(axis=2)
        allowed = np.flatnonzero((chosen[:, None] != words[None, :, None]).all(axis=2))
        best = allowed[np.lexsort((loss.ravel()[allowed], wrong.ravel()[allowed]))[:width]]
        chosen = np.column_stack([chosen[best // len(words)], words[best % len(words)]])
        gold, rival, total = (part.reshape(-1, rows)[best] for part in (gold, rival, total))
    return list(map(tuple, chosen[:keep].tolist()))
