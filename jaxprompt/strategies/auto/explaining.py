"""Reporting what `auto` chose, as a dictionary, as text, and as options that reproduce the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from jaxprompt.errors import listing
from jaxprompt.options import Options
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked.features import is_prompted
from jaxprompt.predictors.stacked.reading import FeatureSettings
from jaxprompt.shell import as_arguments, label_argument
from jaxprompt.strategies.auto.candidates import Candidate
from jaxprompt.strategies.auto.settings import NO_ENCODERS
from jaxprompt.strategies.auto.stacking import HeldOut
from jaxprompt.strategies.prompting import given_layout
from jaxprompt.strategies.training_data import TrainingData

_WEAKEST_CLASSES = 3
_MOST_WORDS_REPEATED = 12  # with more classes, derived label words are left out of the reported options


def explain(
    options: Options,
    multi_label: bool | None,
    data: TrainingData,
    words: Sequence[Sequence[str]] | None,
    best: Candidate,
    tried: Sequence[Candidate],
    settings: FeatureSettings,
) -> dict[str, Any]:
    """Return a dictionary that describes the chosen candidate and those that were tried.

    docs/auto.md lists the keys.
    """
    readers, stacking_weights = [reading.reader for reading in best.readings], best.stacking_weights
    shown = words or (best.found_words and [[word] for word in best.found_words])
    by_label = shown and {
        label_argument(label): list(choices) for label, choices in zip(data.classes, shown, strict=True)
    }
    encoders = ",".join(reader.source.name for reader in readers if not is_prompted(reader)) or NO_ENCODERS
    method = f"auto:encoders={encoders}" + ",prompt=false" * (not is_prompted(readers[0]))
    method += ",ngrams=true" * bool(settings.ngrams)
    if multi_label is not None:
        method += f",multi_label={str(multi_label).lower()}"
    again: dict[str, Any] = {"method": method} | (_named(readers[0]) if is_prompted(readers[0]) else {})
    if layout := given_layout(options):
        again["template"] = layout
    if words and (data.words or (len(words) <= _MOST_WORDS_REPEATED and not data.descriptions)):
        again["words"] = by_label
    again |= {name: int(value) for name in ("max_length", "seed") if (value := getattr(options, name))}
    if isinstance(weighing := options.class_weight, Mapping):
        weighing = {label_argument(label): float(weight) for label, weight in weighing.items()}
    again |= {"class_weight": weighing} if weighing else {}
    weights = stacking_weights.weights * (stacking_weights.scales > 0)
    held_out = _held_out(best, tried)
    right, gold, described = held_out.right(), held_out.targets, list((data.descriptions or {}).values())
    members = zip(data.classes, gold.matrix.T > 0, strict=True) if gold.exclusive else ()
    return {
        "options": again | ({"descriptions": by_class(data, described)} if described else {}),
        "arguments": as_arguments(again | ({"descriptions": "FILE"} if described else {})),
        "words": by_label or None,
        "words_from": "given" if data.words else "names" if words else "answers" if shown else None,
        "accuracy": held_out.accuracy(),
        "interval": _interval(right),
        "held_out_rows": len(right),
        "recalls": {
            label_argument(label): float(right[rows].mean()) if rows.any() else None for label, rows in members
        },
        "evidence": [
            {
                "model": None if probe.reader is None else readers[probe.reader].source.name,
                "evidence": probe.name,
                "share": share,
                "accuracy": accuracy,
            }
            for probe, share, accuracy in zip(
                best.probes, (weights / (weights.sum() or 1)).tolist(), stacking_weights.accuracies, strict=True
            )
        ],
        "tried": [
            _named(candidate.readings[0].reader)
            | {"loss": candidate.stacking_weights.loss, "accuracy": candidate.stacking_weights.held_out.accuracy()}
            for candidate in sorted(tried, key=lambda candidate: candidate.stacking_weights.loss)
        ],
    }


def by_class(data: TrainingData, values: Sequence[Any] | None) -> dict[str, Any] | None:
    """Return one value for each class as a dictionary."""
    return None if values is None else dict(zip(map(label_argument, data.classes), values, strict=True))


def _held_out(best: Candidate, tried: Sequence[Candidate]) -> HeldOut:
    """Return held-out predictions in which each row's prompt was also chosen without that row."""
    found = best.stacking_weights.held_out
    if not any(best is candidate for candidate in tried):  # the prompt was chosen on a small part of the rows
        return found
    each = [candidate.stacking_weights.held_out for candidate in tried]
    chosen = np.argmin([held_out.losses for held_out in each], axis=0)
    return found._replace(logits=np.stack([held_out.logits for held_out in each])[chosen, np.arange(len(chosen))])


def _interval(right: np.ndarray) -> list[float] | None:
    """Return the 90% Wilson interval for the accuracy, or None if no row was held out."""
    if not len(right):
        return None
    return list(map(float, binomtest(int(right.sum()), len(right)).proportion_ci(0.9, "wilson")))


def as_text(explanation: Mapping[str, Any]) -> str:
    """Summarise an explanation for the end of a fit."""
    lines = [f"The same choice as options: {explanation['arguments']}"]
    if explanation["words_from"] == "answers":
        pairs = (f"{label}={answers[0]}" for label, answers in explanation["words"].items())
        lines.append(f"The model's own answer that marks each class: {listing(pairs)}")
    if (accuracy := explanation["accuracy"]) is None:
        return "\n".join(
            [
                *lines,
                "No row could be held out, so the accuracy is unknown. Give each class at least two labelled rows.",
            ]
        )
    low, high = explanation["interval"]
    last = f"Cross-validated accuracy: {accuracy:.0%} (90% interval: {low:.0%} to {high:.0%})."
    recalls = {name: recall for name, recall in explanation["recalls"].items() if recall is not None}
    weak = [name for name in sorted(recalls, key=recalls.__getitem__) if recalls[name] < accuracy][:_WEAKEST_CLASSES]
    if weak:
        shown = ", ".join(f"{name!r} ({recalls[name]:.0%} found)" for name in weak)
        last += f" Weakest {'classes' if weak[1:] else 'class'}: {shown}."
    return "\n".join([*lines, last])


def _named(reader: PromptModel) -> dict[str, Any]:
    return {"model": reader.source.name, "template": reader.task.template.text}
