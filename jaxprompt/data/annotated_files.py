"""Two plain-text layouts that are not tables: CoNLL's token a line, and SemEval's relation files."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from jaxprompt.data.table import Record, Table
from jaxprompt.data.text import TextFile
from jaxprompt.errors import JaxpromptError, listing

_CONLL_SUFFIXES = (".conll", ".bio", ".iob")
_SEMEVAL_SENTENCE = re.compile(r'\d+\s+"(.*<e[12]>.*)"')
_PREFIXED = re.compile(r"([BIESLU])-(.+)")
_LINES_SAMPLED = 200


def read_annotated(file: TextFile) -> Table | None:
    """None if the file is in neither layout."""
    first = list(islice(filter(str.strip, file.lines()), _LINES_SAMPLED))
    if first and _SEMEVAL_SENTENCE.fullmatch(first[0].strip()):
        return Table(file.name, ["text", "label"], lambda: _semeval(file))
    rows = [cells for cells in map(_cells, first) if cells[0] != "-DOCSTART-"]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    tagged = width > 1 and count > 0.7 * len(rows) and any(re.fullmatch(r"O|[BI]-\S+", cells[-1]) for cells in rows)
    if not tagged and not (rows and file.name.lower().endswith(_CONLL_SUFFIXES)):
        return None
    prefixed = width > 1 and any(re.match(r"[BI]-", _cells(line)[-1]) for line in file.lines() if line.strip())
    return Table(file.name, ["text", "tokens", "tags"][: 2 + (width > 1)], lambda: _conll(file, width, prefixed))


def tag_spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's first token, the token after its last, and its type. An `I-` may start one, as in seqeval.

    >>> tag_spans(["B-a", "I-a", "B-a", "O", "I-b", "c", "c"])
    [(0, 2, 'a'), (2, 3, 'a'), (4, 5, 'b'), (5, 7, 'c')]
    """
    spans: list[tuple[int, int, str]] = []
    going = None
    for at, tag in enumerate(tags):
        prefix, kind = match.groups() if (match := _PREFIXED.fullmatch(tag)) else ("I", tag)
        if tag != "O" and kind == going and prefix in "IEL":
            spans[-1] = spans[-1][0], at + 1, kind
        elif tag != "O":
            spans.append((at, at + 1, kind))
        going = kind if tag != "O" and prefix in "BI" else None
    return spans


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def _conll(file: TextFile, width: int, prefixed: bool) -> Iterator[Record]:
    for filled, lines in groupby(enumerate(file.lines(), 1), lambda line: bool(line[1].strip())):
        rows = [(number, _cells(line)) for number, line in lines if filled and not line.startswith("-DOCSTART-")]
        for number, cells in rows:
            if len(cells) != width:
                problem = f"it has {len(cells)} columns where other lines have {width}. Give each token its tag."
                raise JaxpromptError(f"{file.name}, row {number}: {problem}")
            if prefixed and cells[-1] != "O" and not _PREFIXED.fullmatch(cells[-1]):
                problem = f"the tag {listing(cells[-1:])} is unknown. Write O, or B- or I- and then a type."
                raise JaxpromptError(f"{file.name}, row {number}: {problem}")
        if rows:
            tokens, tags = [cells[0] for _, cells in rows], [cells[-1] for _, cells in rows]
            yield Record(rows[0][0], [" ".join(tokens), tokens, tags][: 2 + (width > 1)])


def _semeval(file: TextFile) -> Iterator[Record]:
    """A numbered sentence, then its relation if that is known, then perhaps a comment."""
    held: Record | None = None
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if match := _SEMEVAL_SENTENCE.fullmatch(line):
            yield from filter(None, [held])
            held = Record(number, [match[1], None])
        elif held and held.cells[1] is None and re.fullmatch(r"\S+", line) and not line.startswith("Comment"):
            held = Record(held.number, [held.cells[0], line])
        elif line and not line.startswith("Comment"):
            raise JaxpromptError(f"{file.name}, row {number}: this is no numbered sentence, relation or comment.")
    yield from filter(None, [held])
