"""CSV, TSV and their relatives, and files of one text a line."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice

from jaxprompt.data import limits
from jaxprompt.data.header import table_of_grid, usual_width
from jaxprompt.data.names import plain
from jaxprompt.data.table import Record, Table
from jaxprompt.data.text import TextFile
from jaxprompt.errors import JaxpromptError

_SEPARATORS = ",;\t|@"
_SAMPLE_LINES = 60
_SAMPLE_LINE_LENGTH = 4000
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(file: TextFile, known: Collection[str], header: bool | None, named_as_table: bool) -> Table:
    """`named_as_table` says that the file's extension promises columns, so prose is not expected."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    sample = list(map(_shortened, islice((line for line in file.lines() if line.strip()), _SAMPLE_LINES)))
    if not sample:
        raise JaxpromptError(f"{file.name} is empty.")
    # The marks that stand between two known column names.
    in_header = [mark for mark in _SEPARATORS if any(_known_cells(line, mark, known) > 1 for line in sample[:20])]
    separator = _separator(sample, in_header)
    # Under a lone "text", commas are part of the texts. Above a table, it is a title.
    lone_name = (
        plain(sample[0]) in known and separator not in sample[0] and not _looks_like_table(sample[1:], separator)
    )
    if in_header or (not lone_name and _splits(sample, separator)):
        first_is_header = _known_cells(sample[0], separator, known) and not _is_prose([sample[0].split(separator)])
        if named_as_table or in_header or first_is_header or header or _looks_like_table(sample, separator):
            quoted = _uses_quoting(file, separator)
            table = table_of_grid(file.name, lambda: _split(file, separator, quoted), known, header)
            if header is None and not table.named and _is_prose(list(csv.reader(sample, delimiter=separator))):
                raise JaxpromptError(
                    f"{file.name} has no header, and each {separator!r} could be punctuation or a separator. "
                    "For one text a line, add a first line that says text. For columns, pass --no-header."
                )
            return table
    return _one_column(file, known, header, from_spreadsheet=named_as_table or lone_name)


def _one_column(file: TextFile, known: Collection[str], header: bool | None, from_spreadsheet: bool) -> Table:
    """A spreadsheet quotes its cells and may have a header. A plain list of texts does neither."""
    mark = next((mark for mark in ",;\t" if from_spreadsheet and _is_one_quoted_column(file, mark)), None)
    header = header if from_spreadsheet else bool(header)
    table = table_of_grid(file.name, lambda: _split(file, mark or "\n", mark is not None), known, header)
    if not table.named:
        table.columns, table.notes = ["text"], ["one text a line"]
    return table


def _shortened(line: str) -> str:
    """The separators of a huge line are usually near its ends."""
    half = _SAMPLE_LINE_LENGTH // 2
    return line if len(line) < 2 * half else line[:half] + line[-half:]


def _known_cells(line: str, separator: str, known: Collection[str]) -> int:
    return len({plain(cell) for cell in line.split(separator)} & set(known))


def _separator(sample: list[str], in_header: list[str]) -> str:
    """The likeliest separator, which need not occur at all."""
    # Prose has commas on every line often enough, but not tabs.
    tabbed = sum("\t" in line for line in sample) > 0.8 * len(sample)
    candidates = in_header or (["\t"] if tabbed else list(_SEPARATORS))
    if len(candidates) == 1:
        return candidates[0]
    from clevercsv import Detector

    dialect = Detector().detect("".join(sample), delimiters=candidates)
    # On a tie, which a few lines can make, the detector has no answer.
    return (dialect and dialect.delimiter) or max(candidates, key=lambda mark: sum(mark in line for line in sample))


def _splits(sample: list[str], separator: str) -> bool:
    """Whether most lines hold the separator outside quotes."""
    return (separator == "\t" and "\t" in sample[0]) or usual_width(list(csv.reader(sample, delimiter=separator))) > 1


def _looks_like_table(sample: list[str], separator: str) -> bool:
    rows = list(csv.reader(sample, delimiter=separator))
    width = usual_width(rows or [[]])
    regular = [row for row in rows if len(row) == width]
    if width <= 1 or len(regular) < 0.7 * len(rows):
        return False
    return separator == "\t" or (len(regular) >= 3 and not _is_prose(regular))


def _is_prose(rows: list[list[str]]) -> bool:
    """Punctuation is followed by a space, a mention comes after one, and a separator does neither."""
    spaced = sum(len(row) > 1 and (row[1].startswith(" ") or row[0][-1:] in ("", " ")) for row in rows)
    starts_with_labels = all(row[0].isdigit() for row in rows) or 1 < len({row[0] for row in rows}) <= len(rows) / 4
    ends_with_labels = all(len(cell.split()) == 1 for row in rows for cell in row[1:])
    return spaced > 0.7 * len(rows) and not starts_with_labels and not ends_with_labels


def _uses_quoting(file: TextFile, separator: str) -> bool:
    """Whether `"` wraps cells, as in CSV, or is ordinary text, as in most TSV files.

    The whole file decides, because one bare quote far down would otherwise swallow the rows after it.
    """
    widths: list[int] = []
    stray_quote = False
    for line in file.lines():
        if '"' in line and not stray_quote:
            cells = line.rstrip("\n").split(separator)
            stray_quote = any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
        if (count := line.count(separator)) not in widths and line.strip() and (count or widths):
            widths.append(count)
    if not stray_quote:
        return True
    quoted_widths, merged = set(), None
    try:
        for number, row in _split(file, separator, True):
            quoted_widths.add(len(row) - 1)
            text = "".join(row)
            if len(row) > 1 and "\n" in text and text.count(separator) == text.count("\n") * (len(row) - 1):
                merged = merged or number  # each of its lines is a whole row by itself
    except JaxpromptError:
        if len(widths) == 1 or separator == "\t":
            return False
        raise
    # Where both readings give a table, the separator's custom decides. Spreadsheets' separators come with quoting.
    if separator == "\t":
        return not merged and not (len(widths) == 1 and widths[0] in quoted_widths)
    if merged and separator not in ",;":
        raise JaxpromptError(
            f"{file.name}, row {merged}: its quote could be text, or could open a cell of several lines. "
            "Save the file with commas, or as JSON Lines."
        )
    return True


def _is_one_quoted_column(file: TextFile, separator: str) -> bool:
    try:
        return all(len(cells) <= 1 for _, cells in _split(file, separator, True))
    except JaxpromptError:
        return False


def _split(file: TextFile, separator: str, quoted: bool) -> Iterator[Record]:
    if not quoted:
        for number, line in enumerate(file.lines(), 1):
            yield Record(number, line.rstrip("\n").split(separator) if line != "\n" else [])
        return
    reader, number = csv.reader(file.lines(), delimiter=separator, strict=True), 1
    try:
        for cells in reader:
            yield Record(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = (
                f"a cell is over the limit of {limits.CELL_CHARACTERS:,} characters, or its quote is never closed."
            )
        else:
            problem = 'a quote is not closed where its cell ends. Wrap the cell in " and double each " inside it.'
        raise JaxpromptError(f"{file.name}, row {number}: {problem}") from None
