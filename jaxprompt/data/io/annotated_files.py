"""Readers for two annotated text formats: CoNLL, with one token per line, and SemEval's relation files."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from jaxprompt.data.io.text import TextFile
from jaxprompt.data.table import Record, Table
from jaxprompt.errors import JaxpromptError, listing

_CONLL_SUFFIXES = (".conll", ".bio", ".iob")
_SEMEVAL_SENTENCE = re.compile(r'\d+\s+"(.*<e[12]>.*)"')
_PREFIX_FIRST, _PREFIX_LAST = re.compile(r"([BIESLUbi])(?:[-_:](.+))?"), re.compile(r"(.+)[-_]([BIESLU])")
_LINES_SAMPLED = 200
UNKNOWN_TAG = "the tag {} is unknown. Write O, or B- or I- and then a type."


def read_annotated(file: TextFile) -> Table | None:
    """Return the table of a CoNLL or SemEval file, or None if the file is in neither format."""
    first = list(islice(filter(str.strip, file.lines()), _LINES_SAMPLED))
    if first and _SEMEVAL_SENTENCE.fullmatch(first[0].strip()):
        return Table(file.name, ["text", "label"], lambda: _semeval(file))
    rows = [cells for cells in map(_cells, first) if not _is_comment(cells)]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    prefixes = {parse_tag(cells[-1])[0] for cells in rows}
    tagged = width > 1 and count > 0.7 * len(rows) and not prefixes.isdisjoint("OBI")
    if not tagged and not (rows and file.name.lower().endswith(_CONLL_SUFFIXES)):
        return None
    numbered = width > 1 and rows[0][0] in ("0", "1") and all(cells[0].isdigit() for cells in rows)
    # GermEval's last column holds nested entities. CoNLL-2003's second-to-last column holds phrase tags.
    nested = numbered and width == 4 and all(parse_tag(cells[-2])[0] and cells[-2] != "B-NP" for cells in rows)
    columns = [int(numbered), width - 1 - nested][: width - numbered]
    return Table(file.name, ["text", "tokens", "tags"][: 1 + len(columns)], lambda: _conll(file, width, columns))


def parse_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix and its entity type. The prefix is empty if the tag is only a type.

    >>> [parse_tag(tag) for tag in ("B_PER", "PER-I", "B", "o", "PER")]
    [('B', 'PER'), ('I', 'PER'), ('B', 'entity'), ('O', ''), ('', 'PER')]
    """
    if match := _PREFIX_FIRST.fullmatch(tag := tag.strip()):
        return match[1].upper(), match[2] or "entity"
    if match := _PREFIX_LAST.fullmatch(tag):
        return match[2], match[1]
    return ("O", "") if tag in ("O", "o", "0") else ("", tag)


def unknown_tags(tags: Sequence[str]) -> list[str]:
    """Return the tags that have no prefix, if other tags use the prefix B or I."""
    prefixes = [parse_tag(tag)[0] for tag in tags]
    return [tag for tag, prefix in zip(tags, prefixes, strict=True) if not prefix] if {"B", "I"} & {*prefixes} else []


def tag_spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each entity's start token, exclusive end token and type. As in seqeval, an `I-` tag may start an entity.

    >>> tag_spans(["B-a", "I-a", "B-a", "O", "I-b", "c", "c"])
    [(0, 2, 'a'), (2, 3, 'a'), (4, 5, 'b'), (5, 7, 'c')]
    """
    spans: list[tuple[int, int, str]] = []
    going = None
    for at, (prefix, kind) in enumerate(map(parse_tag, tags)):
        if kind == going and prefix in "IEL":
            spans[-1] = spans[-1][0], at + 1, kind
        elif prefix != "O":
            spans.append((at, at + 1, kind))
        going = kind if prefix in "BI" else None
    return spans


def _is_comment(cells: list[str]) -> bool:
    """Return whether a CoNLL line is a comment or a document marker. A `#` that is followed by a tag is a token."""
    return cells[0] == "-DOCSTART-" or (
        cells[0].split()[:1] == ["#"] and len(" ".join(cells).split()) > 2 and not parse_tag(cells[-1])[0]
    )


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def _conll(file: TextFile, width: int, columns: list[int]) -> Iterator[Record]:
    """Yield one record per sentence. `columns` holds the index of the token column, and of the tag column if any."""
    lines = [] if len(columns) == 1 else (cells for cells in map(_cells, file.lines()) if len(cells) == width)
    unknown = unknown_tags(list({cells[columns[-1]] for cells in lines if not _is_comment(cells)}))
    for filled, block in groupby(enumerate(map(_cells, file.lines()), 1), lambda line: bool(line[1])):
        rows = [(number, cells) for number, cells in block if filled and not _is_comment(cells)]
        for number, cells in rows:
            if len(cells) != width:
                problem = f"it has {len(cells)} columns where other lines have {width}. Give each token its tag."
                raise JaxpromptError(f"{file.name}, row {number}: {problem}")
            if cells[columns[-1]] in unknown:
                raise JaxpromptError(f"{file.name}, row {number}: {UNKNOWN_TAG.format(listing([cells[columns[-1]]]))}")
        if rows:
            tokens, *tags = ([cells[at] for _, cells in rows] for at in columns)
            yield Record(rows[0][0], [" ".join(tokens), tokens, *tags])


def _semeval(file: TextFile) -> Iterator[Record]:
    """Yield one record per SemEval entry: a numbered sentence, an optional relation and an optional comment."""
    held: Record | None = None
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if match := _SEMEVAL_SENTENCE.fullmatch(line):
            yield from filter(None, [held])
            held = Record(number, [match[1], None])
        elif held and held.cells[1] is None and re.fullmatch(r"\S+", line) and not line.startswith("Comment"):
            held = Record(held.number, [held.cells[0], line])
        elif line and not line.startswith("Comment"):
            raise JaxpromptError(f"{file.name}, row {number}: expected a numbered sentence, relation or comment.")
    yield from filter(None, [held])
