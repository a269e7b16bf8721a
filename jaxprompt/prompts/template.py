"""The template language: `{field}`, `{field|filter}`, `{mask}`, `{sep}` and `{soft}` among literal text."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import groupby, islice

from jaxprompt.errors import JaxpromptError, suggest

_KEEPS = ("keep:start", "keep:end", "keep:ends", "keep:all")
CHARACTERS_PER_TOKEN = 4
"""The estimated number of characters in a token, for a model whose tokenizer is unknown."""
FILTERS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "lower_first": lambda text: text[:1].lower() + text[1:],
    "upper_first": lambda text: text[:1].upper() + text[1:],
    "drop_last": lambda text: text[:-1],
    "drop_punctuation": lambda text: text.rstrip(" .,;:!?…。，！？"),  # noqa: RUF001
}


class Marker(Enum):
    MASK = "mask"
    SEPARATOR = "sep"


@dataclass(frozen=True)
class Field:
    """A `{field}` in a template, which is filled with text from each row."""

    name: str
    filters: tuple[str, ...] = ()
    after_space: bool = False
    """Whether a space precedes the field. Byte-level tokenizers merge that space into the field's first word."""
    max_tokens: int | None = None
    keeps: str = "start"
    """The part of the field to keep when a prompt is too long: "start", "end", both "ends", or "all"."""

    def kept_from_start(self, size: int) -> int:
        """Return how many of the `size` kept tokens come from the field's start. The rest come from its end."""
        return {"end": 0, "ends": size // 2}.get(self.keeps, size)

    def cut[Cut: (str, list[int])](self, whole: Cut, size: int) -> Cut:
        """Truncate a text or a list of tokens to length `size`, keeping the part that `keeps` names."""
        head = self.kept_from_start(size)
        return whole if len(whole) <= size else whole[:head] + whole[len(whole) - size + head :]

    def render(self, value: str) -> str:
        text = value.strip()
        for name in self.filters:
            text = FILTERS[name](text)
        return " " + text if self.after_space and text else text


@dataclass(frozen=True)
class Soft:
    """A run of soft tokens, whose embeddings are trained."""

    count: int
    leads: bool = False
    """Whether the tokens start the whole sequence, in which case they are not repeated in demonstrations."""
    origin: tuple[int, ...] = ()
    """The ids of the real tokens that the soft tokens replace, if any."""


type Piece = str | Field | Marker | Soft


@dataclass(frozen=True)
class Template:
    """A parsed template: its source text, and its sequence of literal strings, fields, markers and soft tokens."""

    text: str
    pieces: tuple[Piece, ...]

    @property
    def soft(self) -> list[Soft]:
        return [piece for piece in self.pieces if isinstance(piece, Soft)]

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.name for piece in self.pieces if isinstance(piece, Field)))

    @property
    def masks(self) -> int:
        return self.pieces.count(Marker.MASK)

    @property
    def masks_are_adjacent(self) -> bool:
        return sum(is_mask for is_mask, _ in groupby(piece is Marker.MASK for piece in self.pieces)) == 1

    def as_text(self, row: Mapping[str, str], answer: str | None = None) -> str:
        """Return the template filled with `row` and `answer`. If `answer` is None, the text stops before the mask."""
        pieces = self.pieces[: self.pieces.index(Marker.MASK)] if answer is None else self.pieces
        markers: dict[Piece, str] = {Marker.MASK: answer or "", Marker.SEPARATOR: "\n"}
        return "".join(
            piece.render(row[piece.name])[: piece.max_tokens and piece.max_tokens * CHARACTERS_PER_TOKEN]
            if isinstance(piece, Field)
            else markers.get(piece, str(piece))
            for piece in pieces
        )

    def require_mask(self) -> "Template":
        if not self.masks:
            raise JaxpromptError(
                f"The template {self.text!r} has no {{mask}}. Write {{mask}} where the label word goes, "
                "as in '{text} It was {mask}.'"
            )
        return self


def parse_template(text: str) -> Template:
    if not isinstance(text, str):
        raise JaxpromptError(f"A template is one string, such as '{{text}} It was {{mask}}.', not {text!r}.")
    pieces: list[Piece] = []
    literal = ""
    for match in re.finditer(r"\{\{|\}\}|\{([^{}]*)\}|[^{}]+|.", text):
        if match[0] in ("{", "}"):
            raise JaxpromptError(
                f"The template {text!r} has an unmatched {match[0]!r}. Write it twice for a literal brace."
            )
        if match[1] is None:
            literal += match[0][0] if match[0] in ("{{", "}}") else match[0]
            continue
        # The space before a mask is dropped, because the label word is tokenised with a leading space.
        pieces += [literal.rstrip(" "), _parse_slot(match[1], literal.endswith(" "), text)]
        literal = ""
    template = Template(text, tuple(piece for piece in [*pieces, literal.rstrip(" ")] if piece != ""))
    if not template.fields:
        raise JaxpromptError(f"The template {text!r} has no field. Write {{text}} where each row's text goes.")
    return template


def _parse_slot(slot: str, after_space: bool, template: str) -> Piece:
    name, *filters = (part.strip() for part in slot.split("|"))
    if not name:
        raise JaxpromptError(f"The template {template!r} has a field with no name. Write {{text}}.")
    soft = re.fullmatch(r"soft(?::([1-9][0-9]{0,2}))?", name)
    if soft or name.lower() in ("mask", "sep"):
        if filters:
            raise JaxpromptError(f"{{{name}}} takes no filter, in the template {template!r}.")
        return Soft(int(soft[1] or 1)) if soft else Marker(name.lower())
    limits = {item: int(match[1]) for item in filters if (match := re.fullmatch(r"tokens:([1-9][0-9]{0,8})", item))}
    named = tuple(item for item in filters if item not in limits and item not in _KEEPS)
    keeps = next((item.partition(":")[2] for item in filters if item in _KEEPS), "start")
    for item in named:
        if item not in FILTERS:
            choices = suggest(item, [*FILTERS, "tokens:N", *_KEEPS])
            raise JaxpromptError(f"Unknown filter {item!r} in the template {template!r}. {choices}")
    return Field(name, named, after_space, min(limits.values(), default=None), keeps)


def fill_soft(template: str, words: Iterable[str | None] = ()) -> str:
    """Return the template with its soft tokens replaced by `words`. Soft tokens that get no word are removed."""
    left = iter(words)

    def fill(match: re.Match[str]) -> str:
        return "".join(f" {word}" for word in islice(left, int(match[2] or 1)) if word) if match[1] else match[0]

    return re.sub(r"\{\{|\}\}|( ?\{\s*soft(?::(\d+))?\s*\})", fill, template)


def with_soft_before_mask(template: str, count: int) -> str:
    pattern = r"(?i)\{\{|\}\}|( ?\{\s*mask\s*\})"
    return re.sub(pattern, lambda match: f" {{soft:{count}}} {{mask}}" if match[1] else match[0], template)
