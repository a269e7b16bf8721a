"""The lines of a text file, in the encoding it was saved in."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import chardet

from jaxprompt.data import limits
from jaxprompt.errors import JaxpromptError

# What editors and spreadsheets save. With every code page to choose from, the detector misreads more short files.
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac_roman", "koi8-r", "cp874"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", *(f"cp{number}" for number in range(1250, 1259))),
]


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self.path, self.name = path, name
        self.encoding = (
            encoding
            or chardet.detect(non_ascii_block(path), include_encodings=_ENCODINGS, max_bytes=2**20)["encoding"]
            or "utf-8"
        )

    def lines(self) -> Iterator[str]:
        """Each line with its ending, which is always a line feed."""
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
    """The file's first megabyte that is not plain ASCII, or nothing. All encodings agree on ASCII."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(2**20) + file.readline(2**20), b"")
        return next((block for block in blocks if not block.isascii()), b"")
