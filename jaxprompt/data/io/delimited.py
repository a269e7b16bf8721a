"""Readers for CSV, TSV and other delimited files, and for files with one text per line."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import dropwhile, islice

from jaxprompt.data import limits
from jaxprompt.data.io.header import table_of_grid, usual_width
from jaxprompt.data.io.text import TextFile
from jaxprompt.data.names import plain
from jaxprompt.data.table import SAMPLE_ROWS, Record, Table
from jaxprompt.errors import JaxpromptError

_SEPARATORS = ",;\t|@"
_SAMPLE_LINES = 60
_SAMPLE_LINE_LENGTH = 4000
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "none": "\n"}
_INSIDE_A_WORD = re.compile(r"\d,\d{3}\b|\d,\d+ \w|@[\w-]+\.\w")  # as in 1,200 or ann@example.com
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(
    file: TextFile, known: Collection[str], header: bool | None, delimiter: str | None, named_as_table: bool
) -> Table:
    """Return the table of a text file. `named_as_table` means that its extension, such as .csv, implies columns."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    sample = list(map(_shortened, islice((line for line in file.lines() if line.strip()), _SAMPLE_LINES)))
    if not sample:
        raise JaxpromptError(f"{file.name} is empty.")
    if delimiter is not None:
        if len(given := _NAMED_SEPARATORS.get(delimiter, delimiter)) != 1 or given in '"\r':
            raise JaxpromptError(f"--delimiter takes one character, 'tab' or 'none', and not {delimiter!r}.")
        return _table(file, known, header, given, given != "\n" and _uses_quoting(file, given))
    # Find the separators that occur between two known column names.
    in_header = [mark for mark in _SEPARATORS if any(_known_cells(line, mark, known) > 1 for line in sample[:20])]
    separator = _separator(sample, in_header)
    # A first line such as "text" is the header of one column, whose commas are punctuation, unless a table follows.
    lone_name = (
        plain(sample[0]) in known and separator not in sample[0] and not _looks_like_table(sample[1:], separator)
    )
    if in_header or (not lone_name and _splits(sample, separator)):
        first_is_header = _known_cells(sample[0], separator, known) and not _is_prose(
            [sample[0].split(separator)], separator
        )
        if named_as_table or in_header or first_is_header or header or _looks_like_table(sample, separator):
            table = _table(file, known, header, separator, _uses_quoting(file, separator))
            if (
                header is None
                and not table.named
                and _is_prose(list(csv.reader(sample, delimiter=separator)), separator)
            ):
                raise JaxpromptError(
                    f"{file.name} has no header, and each {separator!r} could be punctuation or a separator. "
                    "For one text a line, pass --delimiter none. For columns, pass --no-header."
                )
            return table
    # A spreadsheet export quotes its cells and may have a header. A plain list of texts does neither.
    from_spreadsheet = named_as_table or lone_name
    mark = next((mark for mark in ",;\t" if from_spreadsheet and _is_one_quoted_column(file, mark)), "\n")
    return _table(file, known, header if from_spreadsheet else bool(header), mark, quoted=mark != "\n")


def _table(file: TextFile, known: Collection[str], header: bool | None, separator: str, quoted: bool) -> Table:
    if quoted and (number := _swallowing_row(file, separator)):
        raise JaxpromptError(
            f'{file.name}, row {number}: its quote (") could be text, or could open a cell of several lines. '
            'If it is text, wrap the cell in " and double each " inside it. If not, save it as xlsx or JSON Lines.'
        )
    table = table_of_grid(file.name, lambda: _split(file, separator, quoted), known, header)
    if not table.named and len(table.columns) == 1:
        table.columns, table.notes = ["text"], ["one text a line"]
    return table


def _shortened(line: str) -> str:
    """Return only the start and the end of a very long line, which is where its separators usually are."""
    half = _SAMPLE_LINE_LENGTH // 2
    return line if len(line) < 2 * half else line[:half] + line[-half:]


def _known_cells(line: str, separator: str, known: Collection[str]) -> int:
    return len({plain(cell) for cell in line.split(separator)} & set(known))


def _separator(sample: list[str], in_header: list[str]) -> str:
    """Return the most likely separator, which may not occur in the sample at all."""
    # Prose often has a comma on every line, but rarely a tab.
    tabbed = sum("\t" in line for line in sample) > 0.8 * len(sample)
    candidates = in_header or (["\t"] if tabbed else list(_SEPARATORS))
    if len(candidates) == 1:
        return candidates[0]
    from clevercsv import Detector

    dialect = Detector().detect("".join(sample), delimiters=candidates)
    # The detector returns nothing on a tie, which can happen in a short file.
    return (dialect and dialect.delimiter) or max(candidates, key=lambda mark: sum(mark in line for line in sample))


def _splits(sample: list[str], separator: str) -> bool:
    """Return whether most lines hold the separator outside quotes."""
    return (separator == "\t" and "\t" in sample[0]) or usual_width(list(csv.reader(sample, delimiter=separator))) > 1


def _looks_like_table(sample: list[str], separator: str) -> bool:
    rows = list(csv.reader(sample, delimiter=separator))
    width = usual_width(rows or [[]])
    regular = [row for row in rows if len(row) == width]
    if width <= 1 or len(regular) < 0.7 * len(rows):
        return False
    return separator == "\t" or (len(regular) >= 3 and not _is_prose(regular, separator))


def _is_prose(rows: list[list[str]], separator: str) -> bool:
    """Return whether the separator looks like prose: it is next to a space, or inside a number or address."""
    if sum(len(row) > 1 and bool(_INSIDE_A_WORD.search(row[0][-1:] + separator + row[1])) for row in rows) > 0.7 * len(
        rows
    ):
        return not all(row[0].isdigit() for row in rows)
    spaced = sum(len(row) > 1 and (row[1].startswith(" ") or row[0][-1:] in ("", " ")) for row in rows)
    starts_with_labels = all(row[0].isdigit() for row in rows) or 1 < len({row[0] for row in rows}) <= len(rows) / 4
    ends_with_labels = all(len(cell.split()) == 1 for row in rows for cell in row[1:])
    return spaced > 0.7 * len(rows) and not starts_with_labels and not ends_with_labels


def _uses_quoting(file: TextFile, separator: str) -> bool:
    """Return whether `"` quotes cells, as in CSV, or is ordinary text, as in most TSV files.

    The whole file is checked, because one stray quote near its end would otherwise merge the rows after that quote.
    """
    quoted_lines = (line.rstrip("\n").split(separator) for line in file.lines() if '"' in line)
    if not any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cells in quoted_lines for cell in cells):
        return True
    below_titles = dropwhile(lambda line: separator not in line, file.lines())
    bare_widths = {line.count(separator) + 1 for line in below_titles if line.strip()}
    try:
        quoted_widths = {len(cells) for _, cells in _split(file, separator, True)}
    except JaxpromptError:
        if len(bare_widths) == 1 or separator == "\t":
            return False
        raise
    # If the file parses both with and without quoting, follow convention: only TSV files are usually unquoted.
    return separator != "\t" or not (
        _swallowing_row(file, "\t") or (len(bare_widths) == 1 and bare_widths <= quoted_widths)
    )


def _swallowing_row(file: TextFile, separator: str) -> int | None:
    """Return the number of the first row that seems to be several rows merged by two stray quotes, or None."""
    if not any(line.count('"') % 2 for line in file.lines()):
        return None
    seen = {
        (at, _pattern(cell))
        for _, cells in islice(_split(file, separator, True), SAMPLE_ROWS)
        for at, cell in enumerate(cells)
    }
    for number, cells in _split(file, separator, True):
        lines = [line.split(separator) for line in separator.join(cells).split("\n")]
        if len(lines) == 1 or lines[0] == [""] or any(len(line) != len(cells) for line in lines if line != [""]):
            continue
        if len(cells) > 1:
            # Merged rows leave labels or ids inside the quoted cell, so only cells in there count as evidence.
            column = next(at for at, cell in enumerate(cells) if "\n" in cell)
            inside = [*islice(enumerate(lines[0]), column + 1, None), *islice(enumerate(lines[-1]), column)]
            seen.update(enumerate(map(_pattern, cells)))
            inches = cells[column][-1].isdigit() and all(cell.isalpha() for _, cell in inside)
            familiar = any(cell.strip() and (at, _pattern(cell)) in seen for at, cell in inside)
            if separator not in ",;" or inches or familiar:
                return number
        else:
            # With only two quotes in the file, a quote after a digit means inches, and similar lines are rows.
            alike = len({text[:1].isupper() for (text,) in lines}) == 1 and all(
                text[-1:] not in ",:" for (text,) in lines
            )
            lone = sum(line.count('"') for line in file.lines()) == 2
            return number if lone and (cells[0][-1].isdigit() or (alike and len(lines) > 2)) else None
    return None


def _pattern(cell: str) -> str:
    """Return the cell with each run of digits replaced by 0, so that all ids or dates of one format compare equal."""
    return re.sub(r"\d+", "0", cell.strip())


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
