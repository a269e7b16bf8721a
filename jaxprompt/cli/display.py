"""Reports as text for a terminal. Users' text is quoted, so that its control characters stay text."""

from collections.abc import Sequence
from typing import Any

_MOST_CLASSES_IN_A_MATRIX = 12


def evaluation(report: dict[str, Any]) -> str:
    names = [name if name.isprintable() else repr(name) for name in report["per_class"]]
    per_class = [
        [name, *(f"{figures[key]:.3f}" for key in ("precision", "recall", "f1")), figures["n"]]
        for name, figures in zip(names, report["per_class"].values(), strict=True)
    ]
    sections = [
        f"{report['n']} rows: accuracy {report['accuracy']:.4f}, macro F1 {report['macro_f1']:.4f}, "
        f"Matthews {report['matthews']:.4f}",
        _grid([["class", "precision", "recall", "f1", "n"], *per_class]),
        _confusion(names, report["confusion"]["matrix"]),
    ]
    if unseen := report["unseen_labels"]:
        counts = ", ".join(f"{label!r} ({count})" for label, count in unseen.items())
        sections.append(f"Labels that the model never saw, whose rows count as wrong: {counts}")
    if report["mistakes"]:
        lines = [
            f"  row {mistake['row']}: {mistake['label']!r} taken for {mistake['prediction']!r} "
            f"({mistake['confidence']:.3f})  {' '.join(map(_excerpt, mistake['input'].values()))}"
            for mistake in report["mistakes"]
        ]
        sections.append("\n".join(["Most confident mistakes:", *lines]))
    return "\n\n".join(sections)


def inspection(report: dict[str, Any]) -> str:
    lines = [f"Row {report['row']}", f"  prompt      {report['prompt']!r}", f"  tokens      {report['tokens']}"]
    for field, cut in report["truncated"].items():
        lines.append(f"  truncated   {field} lost {cut['tokens']} tokens: {_excerpt(cut['text'])}")
    for words in report["top_words"]:
        lines.append("  top words   " + ", ".join(f"{word!r} {share:.3f}" for word, share in words))
    for near in report["neighbours"]:
        texts = " ".join(map(_excerpt, near["input"].values()))
        lines.append(f"  neighbour   id {near['id']}, {near['label']!r} {near['share']:.3f}  {texts}")
    lines.append(f"  prediction  {report['prediction']!r} {report['probabilities'][report['prediction']]:.3f}")
    return "\n".join(lines)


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
