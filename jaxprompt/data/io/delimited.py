"""CSV, TSV and their relatives, and files of one text a line."""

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
    """`named_as_table` says that the file's extension promises columns, so prose is not expected."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    sample = list(map(_shortened, islice((line for line in file.lines() if line.strip()), _SAMPLE_LINES)))
    if not sample:
        raise JaxpromptError(f"{file.name} is empty.")
    if delimiter is not None:
        if len(given := _NAMED_SEPARATORS.get(delimiter, delimiter)) != 1 or given in '"\r':
            raise JaxpromptError(f"--delimiter takes one character, 'tab' or 'none', and not {delimiter!r}.")
        return _table(file, known, header, given, given != "\n" and _uses_quoting(file, given))
    # The marks that stand between two known column names.
    in_header = [mark for mark in _SEPARATORS if any(_known_cells(line, mark, known) > 1 for line in sample[:20])]
    separator = _separator(sample, in_header)
    # Under a lone "text", commas are part of the texts. Above a table, it is a title.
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
    # A spreadsheet quotes its cells and may have a header. A plain list of texts does neither.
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
    return separator == "\t" or (len(regular) >= 3 and not _is_prose(regular, separator))


def _is_prose(rows: list[list[str]], separator: str) -> bool:
    """Punctuation is followed by a space, a mention comes after one, and a separator does neither."""
    if sum(len(row) > 1 and bool(_INSIDE_A_WORD.search(row[0][-1:] + separator + row[1])) for row in rows) > 0.7 * len(
        rows
    ):
        return not all(row[0].isdigit() for row in rows)
    spaced = sum(len(row) > 1 and (row[1].startswith(" ") or row[0][-1:] in ("", " ")) for row in rows)
    starts_with_labels = all(row[0].isdigit() for row in rows) or 1 < len({row[0] for row in rows}) <= len(rows) / 4
    ends_with_labels = all(len(cell.split()) == 1 for row in rows for cell in row[1:])
    return spaced > 0.7 * len(rows) and not starts_with_labels and not ends_with_labels


def _uses_quoting(file: TextFile, separator: str) -> bool:
    """Whether `"` wraps cells, as in CSV, or is ordinary text, as in most TSV files.

    The whole file decides, because one bare quote far down would otherwise swallow the rows after it.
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
    # Where both readings give a table, the separator's custom decides. Only tabs usually come without quoting.
    return separator != "\t" or not (
        _swallowing_row(file, "\t") or (len(bare_widths) == 1 and bare_widths <= quoted_widths)
    )


def _swallowing_row(file: TextFile, separator: str) -> int | None:
    """The first row with a quoted cell whose lines look like whole rows, which two stray quotes would have merged."""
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
            # A swallowed row brings its label or its id along. Those that are the merged row's own prove nothing.
            column = next(at for at, cell in enumerate(cells) if "\n" in cell)
            inside = [*islice(enumerate(lines[0]), column + 1, None), *islice(enumerate(lines[-1]), column)]
            seen.update(enumerate(map(_pattern, cells)))
            inches = cells[column][-1].isdigit() and all(cell.isalpha() for _, cell in inside)
            familiar = any(cell.strip() and (at, _pattern(cell)) in seen for at, cell in inside)
            if separator not in ",;" or inches or familiar:
                return number
        else:
            # With one column and no other quote, a quote after a digit is inches, and lines that start alike are rows.
            alike = len({text[:1].isupper() for (text,) in lines}) == 1 and all(
                text[-1:] not in ",:" for (text,) in lines
            )
            lone = sum(line.count('"') for line in file.lines()) == 2
            return number if lone and (cells[0][-1].isdigit() or (alike and len(lines) > 2)) else None
    return None


def _pattern(cell: str) -> str:
    """Ids and dates differ only in their digits."""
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
