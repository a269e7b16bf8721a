"""Reporting what `auto` chose, as a dictionary, as text, and as options that reproduce the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from scipy.special import betaincinv

from jaxprompt.errors import listing
from jaxprompt.options import Options
from jaxprompt.predictors.features import is_prompted
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.shell import as_arguments, label_argument
from jaxprompt.strategies.auto.candidates import Candidate
from jaxprompt.strategies.prompting import given_layout
from jaxprompt.strategies.training_data import TrainingData

NO_ENCODERS = "none"
_MOST_WORDS_REPEATED = 12  # with more classes, derived label words are left out of the reported options


def explain(
    options: Options,
    multi_label: bool | None,
    data: TrainingData,
    words: Sequence[Sequence[str]] | None,
    best: Candidate,
    tried: Sequence[Candidate],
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
    if multi_label is not None:
        method += f",multi_label={str(multi_label).lower()}"
    again: dict[str, Any] = {"method": method} | (_named(readers[0]) if is_prompted(readers[0]) else {})
    if layout := given_layout(options):
        again["template"] = layout
    if words and (data.words or len(words) <= _MOST_WORDS_REPEATED):
        again["words"] = by_label
    again |= {name: int(value) for name in ("max_length", "seed") if (value := getattr(options, name))}
    weights = stacking_weights.weights * (stacking_weights.scales > 0)
    return {
        "options": again,
        "arguments": as_arguments(again),
        "words": by_label or None,
        "words_from": "given" if data.words else "names" if words else "answers" if shown else None,
        "accuracy": stacking_weights.accuracy,
        "held_out_rows": stacking_weights.held_out_rows,
        "recalls": {
            label_argument(label): recall for label, recall in zip(data.classes, stacking_weights.recalls, strict=False)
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
            | {"loss": candidate.stacking_weights.loss, "accuracy": candidate.stacking_weights.accuracy}
            for candidate in sorted(tried, key=lambda candidate: candidate.stacking_weights.loss)
        ],
    }


def as_text(explanation: Mapping[str, Any]) -> str:
    """Summarise an explanation for the end of a fit."""
    if (accuracy := explanation["accuracy"]) is None:
        lines = ["No row could be held out, so the accuracy is unknown. Give each class at least two rows."]
    else:
        rows = explanation["held_out_rows"]
        low, high = betaincinv(accuracy * rows + 0.5, (1 - accuracy) * rows + 0.5, [0.025, 0.975])  # Jeffreys' interval
        lines = [f"Cross-validated accuracy: {accuracy:.0%} ({min(low, accuracy):.0%} to {max(high, accuracy):.0%})."]
        recalls = {name: recall for name, recall in explanation["recalls"].items() if recall is not None and recall < 1}
        if recalls:
            lines[0] += f" Weakest class: {min(recalls, key=recalls.__getitem__)!r}."
    if explanation["words_from"] == "answers":
        pairs = (f"{label}={answers[0]}" for label, answers in explanation["words"].items())
        lines.append(f"The model's own answer that marks each class: {listing(pairs)}")
    return "\n".join([*lines, f"The same choice as options: {explanation['arguments']}"])


def _named(reader: PromptModel) -> dict[str, Any]:
    return {"model": reader.source.name, "template": reader.task.template.text}
