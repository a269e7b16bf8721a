"""Telling a prompt's bias apart from class imbalance, without labels.

A prompt that favours one class and texts that mostly belong to one class both raise that class's mean logit. Removing
the mean helps in the first case and does great harm in the second. docs/results.md describes how the test was chosen.
"""

from collections.abc import Sequence

import numpy as np

from jaxprompt.methods.core import sentence_encoder
from jaxprompt.methods.core.memory import row_text
from jaxprompt.methods.core.protocols import PredictorLike
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import fill_soft, parse_template

CONTENT_FREE_TEXTS = ("N/A", "", "[MASK]")
_SIMILARITY_WEIGHT, _IMBALANCE_THRESHOLD = 2.0, 1.0
_THRESHOLD_FOR_PAIRS = 1.25  # A neutral pair is a poorer baseline than a neutral text.
_MOST_TEXTS_JUDGED = 1000


def content_free_rows(predictor: PredictorLike) -> list[Row]:
    """Return one row for each content-free text, such as "N/A", with that text in every field."""
    return [dict.fromkeys(predictor.task.template.fields, text) for text in CONTENT_FREE_TEXTS]


def sample_of(rows: Sequence[Row], seed: int) -> list[Row]:
    """Return a random sample of the rows that is large enough to estimate the class proportions."""
    return [rows[at] for at in np.random.default_rng([seed, 18]).permutation(len(rows))[:_MOST_TEXTS_JUDGED].tolist()]


def is_imbalanced(
    predictor: PredictorLike, rows: Sequence[Row], logits: np.ndarray, neutral: np.ndarray | None = None
) -> bool:
    """Return whether the classes that the `[N, C]` zero-shot `logits` of `rows` favour really are the common ones.

    The test adds three signs of a common class. First, it scores higher on the rows than on neutral inputs, whose `[C]`
    logits are `neutral` (computed here if not given). Second, its logits have a long lower tail, made by the few rows
    of other classes. Third, a sentence encoder, which does not share the prompt's bias, also finds the rows nearest to
    its label word.
    """
    logits, neutral = _centred(logits), _centred(_neutral_logits(predictor) if neutral is None else neutral)
    mean = logits.mean(axis=0)
    favoured, deviations = mean / (np.linalg.norm(mean) * np.sqrt(len(mean)) + 1e-12), logits - mean
    skewness = (deviations**3).mean(axis=0) / (deviations.std(axis=0) ** 3 + 1e-12)
    evidence = ((mean - neutral) / (deviations.std() + 1e-6) - skewness) @ favoured
    if len(predictor.fields) > 1:  # Similarity measures a text's topic, which says nothing about the class of a pair.
        return bool(evidence > _THRESHOLD_FOR_PAIRS)
    if evidence <= _IMBALANCE_THRESHOLD:
        evidence += _SIMILARITY_WEIGHT * _mean_similarities(predictor, rows) @ favoured
    return bool(evidence > _IMBALANCE_THRESHOLD)


def _neutral_logits(predictor: PredictorLike) -> np.ndarray:
    """Return `[C]` logits: the average of the mean over content-free texts and the mean over label words as texts."""
    words = [dict.fromkeys(predictor.fields, words[0]) for words in predictor.task.words or ()]
    logits = predictor.logits([*content_free_rows(predictor), *words])
    return np.mean([part.mean(axis=0) for part in np.split(logits, [len(CONTENT_FREE_TEXTS)])], axis=0)


def _mean_similarities(predictor: PredictorLike, rows: Sequence[Row]) -> np.ndarray:
    """Return how much nearer the rows are to each class's word than to the other words, in standard deviations."""
    words, template = (
        [words[0] for words in predictor.task.words or ()],
        parse_template(fill_soft(predictor.task.template.text)),
    )
    blank = dict.fromkeys(predictor.fields, "")
    phrases = [template.as_text(blank, f" {word}").strip() if template.masks else word for word in words]
    texts = list(map(row_text, sample_of(rows, 0)))
    vectors = sentence_encoder.embed_sentences(sentence_encoder.DEFAULT_ENCODER, None, [*words, *phrases, *texts])
    of_words, of_phrases, of_texts = np.split(vectors, [len(words), 2 * len(words)])
    similarities = _centred(of_texts @ (of_words + of_phrases).T)
    return similarities.mean(axis=0) / ((similarities - similarities.mean(axis=0)).std() + 1e-6)


def _centred(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(axis=-1, keepdims=True)


def predicted_shares(logits: np.ndarray) -> np.ndarray:
    """Return the proportion of rows that `[N, C]` logits assign to each class, smoothed by adding 0.5 to each count."""
    counts = np.bincount(logits.argmax(axis=1), minlength=logits.shape[1]) + 0.5
    return counts / counts.sum()


def offsets_for_shares(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the `[C]` offsets to add to `[N, C]` logits so that the classes are predicted in the given proportions."""
    offsets = np.zeros(logits.shape[1])
    for label in list(range(logits.shape[1])) * 10:
        shifted = logits + offsets
        margins = shifted[:, label] - np.delete(shifted, label, axis=1).max(axis=1)
        offsets[label] -= np.quantile(margins, 1 - shares[label])
    return (offsets - offsets.mean()).astype(np.float32)
