"""The lines of a text file, in the encoding it was saved in."""

from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from jaxprompt.data import limits
from jaxprompt.errors import JaxpromptError

# In order of preference. Left to choose among all code pages, the detector misreads short cp1252 files.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK = 2**20


class TextFile:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        found = {match.encoding for match in from_bytes(_telling_bytes(path), cp_isolation=_ENCODINGS)}
        if not found:
            raise JaxpromptError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as UTF-8.")
        self.encoding = min(found, key=_ENCODINGS.index)

    def lines(self) -> Iterator[str]:
        """Each line with its ending, which is always a line feed."""
        encoding, number = self.encoding.replace("utf_8", "utf_8_sig"), 0
        with self.path.open(encoding=encoding) as file:
            try:
                while line := file.readline(limits.LINE_CHARACTERS):
                    number += 1
                    if len(line) == limits.LINE_CHARACTERS:
                        raise JaxpromptError(
                            f"{self.name}, row {number}: the line is over the limit of {len(line):,} characters."
                        )
                    if "\0" in line:
                        raise UnicodeError
                    yield line
            except UnicodeError:
                raise JaxpromptError(
                    f"{self.name}: after row {number} there are bytes that are not {self.encoding} text. "
                    "Save it again as UTF-8."
                ) from None


def _telling_bytes(path: Path) -> bytes:
    """The first block that is not plain ASCII, since all the encodings agree on ASCII."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK) + file.readline(limits.LINE_CHARACTERS):
            if not block.isascii():
                return block[: len(block) // 2 * 2] if b"\0" in block else block
    return b""
