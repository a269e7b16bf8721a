"""Formats reports for a terminal. The user's text is quoted, so that control characters in it are escaped."""

from collections.abc import Sequence
from typing import Any

_MOST_CLASSES_IN_A_MATRIX = 12
_OVERALL = {
    "f1": "F1",
    "precision": "precision",
    "recall": "recall",
    "accuracy": "accuracy",
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    "matthews": "Matthews",
    "calibration_error": "calibration error",
}


def evaluation(report: dict[str, Any]) -> str:
    names = [name if name.isprintable() else repr(name) for name in report["per_class"]]
    per_class = [
        [name, *(f"{figures[key]:.3f}" for key in ("precision", "recall", "f1")), figures["n"]]
        for name, figures in zip(names, report["per_class"].values(), strict=True)
    ]
    overall = (f"{title} {report[key]:.4f}" for key, title in _OVERALL.items() if key in report)
    sections = [
        f"{report['n']} rows: {', '.join(overall)}",
        _grid([["class", "precision", "recall", "f1", "n"], *per_class]),
    ]
    if "confusion" in report:
        sections.append(_confusion(names, report["confusion"]["matrix"]))
    if "coverage" in report:
        sections.append(_coverage(report))
    if members := report.get("members"):
        lines = [f"{member['weight']:6.3f}  {member['score']:8.3f}  {member['template']!r}" for member in members]
        sections.append("\n".join(["weight  accuracy  template", *lines]))
    if unseen := report.get("unseen_labels"):
        counts = ", ".join(f"{label!r} ({count})" for label, count in unseen.items())
        sections.append(f"Labels that the model never saw, whose rows count as wrong: {counts}")
    if report.get("mistakes"):
        lines = [
            f"  row {mistake['row']}: {mistake['label']!r} taken for {mistake['prediction']!r} "
            f"({mistake['confidence']:.3f})  {' '.join(map(_excerpt, mistake['input'].values()))}"
            for mistake in report["mistakes"]
        ]
        sections.append("\n".join(["Most confident mistakes:", *lines]))
    return "\n\n".join(sections)


def facts(report: dict[str, Any]) -> str:
    keys = [key for key in report if key.startswith("p_at_")]
    rows = [*((repr(name), scores) for name, scores in report["per_relation"].items()), ("mean", report)]
    figures = ([name, *(f"{scores[key]:.3f}" for key in keys), scores["n"]] for name, scores in rows)
    return _grid([["relation", *(key.replace("p_at_", "P@") for key in keys), "n"], *figures])


def rouge(report: dict[str, Any]) -> str:
    scores = (f"ROUGE-{kind} {report[f'rouge{kind}']:.4f}" for kind in "12L")
    return f"{report['n']} inputs: {', '.join(scores)}"


def prompts(lines: Sequence[dict[str, Any]]) -> str:
    shown = [
        f"{line['dev_accuracy']:12.3f}  {line['dev_loss']:8.3f}  {line['arguments']}" + "  # given" * line["given"]
        for line in lines
    ]
    return "\n".join(["dev accuracy  dev loss  for jaxprompt fit", *shown])


def inspection(report: dict[str, Any]) -> str:
    lines = [f"Row {report['row']}"]
    for member in report.get("members", [report]):
        lines += [f"  prompt      {member['prompt']!r}", f"  tokens      {member['tokens']}"]
        if member.get("windows", 1) > 1:
            lines.append(f"  windows     the text is read in {member['windows']} windows, and this is the first")
        for field, cut in member["truncated"].items():
            lines.append(f"  truncated   {field} lost {cut['tokens']} tokens: {_excerpt(cut['text'])}")
        for words in member["top_words"]:
            lines.append("  top words   " + ", ".join(f"{word!r} {share:.3f}" for word, share in words))
        if "weight" in member:
            label, share = max(member["probabilities"].items(), key=lambda item: item[1])
            lines.append(f"  member      {label!r} {share:.3f}, with weight {member['weight']:.3f}")
    for near in report["neighbours"]:
        texts = " ".join(map(_excerpt, near["input"].values()))
        lines.append(f"  neighbour   id {near['id']}, {near['label']!r} {near['share']:.3f}  {texts}")
    labels = report["prediction"] if isinstance(report["prediction"], list) else [report["prediction"]]
    lines.append("  prediction  " + ", ".join(f"{label!r} {report['probabilities'][label]:.3f}" for label in labels))
    return "\n".join(lines)


def _coverage(report: dict[str, Any]) -> str:
    points = [
        [point["min_confidence"], f"{point['coverage']:.0%}", f"{point['accuracy']:.3f}"]
        for point in report["coverage"][::-4]
    ]
    target = f"an accuracy of {report['target_accuracy']:g} on these rows"
    advice = f"No --min-confidence gives {target}."
    if found := report["threshold"]:
        advice = (
            f"--min-confidence {found['min_confidence']} gives {target}, and answers {found['coverage']:.0%} of them."
        )
    return f"{_grid([['min confidence', 'answered', 'accuracy'], *points])}\n{advice}"


def _confusion(names: list[str], matrix: list[list[int]]) -> str:
    if len(names) <= _MOST_CLASSES_IN_A_MATRIX:
        return _grid([["true \\ predicted", *names], *([name, *row] for name, row in zip(names, matrix, strict=True))])
    cells: list[list[Any]] = [
        [names[true], names[guess], count]
        for true, row in enumerate(matrix)
        for guess, count in enumerate(row)
        if count and true != guess
    ]
    return _grid([["true", "most often taken for", "n"], *sorted(cells, key=lambda cell: cell[2], reverse=True)[:10]])


def _grid(rows: Sequence[Sequence[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            str(cell).rjust(width) if at else str(cell).ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 100 else text[:97] + "...")
