"""Reading the lines of a text file, with its encoding detected."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jaxprompt.data import limits
from jaxprompt.errors import JaxpromptError

# These are the encodings that editors and spreadsheets use. With more choices, chardet misreads more short files.
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac_roman", "koi8-r", "cp874"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", *(f"cp{number}" for number in range(1250, 1259))),
]


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        import chardet  # here, so that `doctor` runs without it

        self.path, self.name = path, name
        self.encoding = (
            encoding
            or chardet.detect(non_ascii_block(path), include_encodings=_ENCODINGS, max_bytes=2**20)["encoding"]
            or "utf-8"
        )

    def lines(self) -> Iterator[str]:
        """Yield each line with its line ending, which is converted to a line feed."""
        number = 0
        try:
            with self.path.open(encoding=self.encoding) as file:
                for number, line in enumerate(iter(partial(file.readline, limits.LINE_CHARACTERS), ""), 1):
                    if "\0" in line:
                        raise UnicodeError
                    if len(line) == limits.LINE_CHARACTERS:
                        raise JaxpromptError(
                            f"{self.name}, row {number}: the line is over the limit of {len(line):,} characters."
                        )
                    yield line.removeprefix("\ufeff")
        except (UnicodeError, LookupError):
            raise JaxpromptError(
                f"{self.name} cannot be read as {self.encoding!r} text after row {number}. "
                "Save it again as UTF-8, or name its encoding, as in --encoding cp1250."
            ) from None


def non_ascii_block(path: Path) -> bytes:
    """Return the file's first 1 MB block that is not all ASCII, or b"". ASCII says nothing about the encoding."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(2**20) + file.readline(2**20), b"")
        return next((block for block in blocks if not block.isascii()), b"")
