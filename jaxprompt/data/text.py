"""The lines of a text file, in the encoding it was saved in."""

from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from jaxprompt.data import limits
from jaxprompt.errors import JaxpromptError

# In order of preference. Left to choose among all code pages, the detector misreads short cp1252 files.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")  # a block of such a file may end inside a character
_BLOCK = 2**20


class TextFile:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        sample = _telling_bytes(path)
        found = {match.encoding for match in from_bytes(sample, cp_isolation=_ENCODINGS)}
        if not found:
            raise JaxpromptError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as UTF-8.")
        self.encoding = min(found, key=_ENCODINGS.index)
        if self.encoding == "cp1252" and _is_mostly_utf8(sample):
            self.encoding = "utf_8"  # so that reading reports the stray bytes, and garbles nothing

    def lines(self) -> Iterator[str]:
        """Each line with its ending, which is always a line feed."""
        encoding, number = self.encoding.replace("utf_8", "utf_8_sig"), 0
        with self.path.open(encoding=encoding) as file:
            try:
                while line := file.readline(limits.LINE_CHARACTERS):
                    if "\0" in line:
                        raise UnicodeError
                    number += 1
                    if len(line) == limits.LINE_CHARACTERS:
                        raise JaxpromptError(
                            f"{self.name}, row {number}: the line is over the limit of {len(line):,} characters."
                        )
                    yield line
            except UnicodeError:
                raise JaxpromptError(
                    f"{self.name}: some bytes from row {number + 1} on are not {self.encoding} text. "
                    "Save it again as UTF-8."
                ) from None


def _is_mostly_utf8(sample: bytes) -> bool:
    beyond_ascii = [letter for letter in sample.decode(errors="replace") if not letter.isascii()]
    return beyond_ascii.count("\ufffd") <= len(beyond_ascii) / 2


def _telling_bytes(path: Path) -> bytes:
    """The first block that is not plain ASCII, since all the encodings agree on ASCII."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK) + file.readline(limits.LINE_CHARACTERS):
            if not block.isascii():
                return block.decode("utf_16", "ignore").encode("utf_16") if block.startswith(_UTF16_MARKS) else block
    return b""
