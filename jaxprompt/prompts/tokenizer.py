"""A wrapper for a model's tokenizer, which ensures that input text is never encoded as a special token."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxprompt.errors import JaxpromptError
from jaxprompt.models.source import Source, read_json

if TYPE_CHECKING:
    import tokenizers

_VECTOR = "<vector>"  # how a negative id is shown


class Tokenizer:
    """Converts between text and token ids, and holds the ids of the model's special tokens."""

    def __init__(self, source: Source) -> None:
        folder = source.tokenizer_folder()
        self.backend = backend = _read_backend(folder, source.name)
        backend.no_padding()
        backend.no_truncation()

        raw, self.kind = source.raw_config, source.config.kind
        self.answer_start: int = raw.get("decoder_start_token_id", raw.get("bos_token_id")) or 0
        self.answer_ends: list[int] = np.ravel([] if (end := raw.get("eos_token_id")) is None else end).tolist()
        self.fills_spans = raw["model_type"] == "t5"
        # A causal model has no mask token. Any id can serve as a placeholder, because the model never sees it.
        token = source.family.mask_token
        mask = backend.token_to_id(_mask_token(folder) or token) if token else self.answer_start
        if mask is None:
            raise JaxpromptError(f"The tokenizer of {source.name} has no mask token.")
        if backend.get_vocab_size() > source.config.vocabulary:
            raise JaxpromptError(f"The tokenizer of {source.name} has more tokens than the model has embeddings.")
        self.mask: int = mask
        self.unknown = next((i for i in map(backend.token_to_id, ("[UNK]", "<unk>")) if i is not None), None)

        pair = backend.encode("a", "a")
        first, second = ([i for i, side in enumerate(pair.sequence_ids) if side == which] for which in (0, 1))
        self.start: list[int] = pair.ids[: first[0]]
        self.separator: list[int] = pair.ids[first[-1] + 1 : second[0]]
        self.end: list[int] = [] if self.kind == "causal" else pair.ids[second[-1] + 1 :]

        # SentencePiece vocabularies hold their special tokens as ordinary pieces, which text can still match.
        self.spelled = {
            index: [i for letter in token.content if (i := backend.token_to_id(letter)) is not None]
            for index, token in backend.get_added_tokens_decoder().items()
            if token.special and index != self.unknown
        }
        if self.kind == "causal":
            self.separator = self.encode_gap("\n")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        self.backend.encode_special_tokens = True  # set here because pickling forgets it
        valid = [text.encode(errors="replace").decode() for text in texts]  # JSON can hold unpaired surrogates
        return [self._as_text(found.ids) for found in self.backend.encode_batch_fast(valid, add_special_tokens=False)]

    @property
    def is_byte_level(self) -> bool:
        return type(self.backend.pre_tokenizer).__name__ == "ByteLevel"

    def unreadable(self, texts: Sequence[str]) -> list[bool]:
        """Return whether each text is unreadable: over a third of its first 400 characters become the unknown token."""
        found = [False] * len(texts)
        for at, text in enumerate(texts if self.unknown is not None else ()):
            if not (opening := text[:400].encode(errors="replace").decode()).isascii():
                tokens = self.backend.encode(opening, add_special_tokens=False)
                spans = (span for span, token in zip(tokens.offsets, tokens.ids, strict=True) if token == self.unknown)
                found[at] = 3 * sum(end - start for start, end in spans) > len("".join(opening.split()))
        return found

    def encode_literal(self, text: str) -> list[int]:
        """Tokenise a template's literal text, without the space that SentencePiece would add before a `.` or `,`."""
        ids = self.encode([text])[0]
        return ids[1:] if ids and not text[0].isspace() and self.spell(ids[:1]) == ["▁"] else ids

    def encode_gap(self, text: str) -> list[int]:
        """Tokenise a separator as if a word followed it, because line breaks are split differently at a text's end."""
        before_word = self.encode([text + "a"])[0][:-1]
        if self.decode(before_word) == text:
            return before_word
        return self.encode_literal(text.rstrip()) if text.strip() else []

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Return each token as it is written in the vocabulary."""
        return [_VECTOR if index < 0 else self.backend.id_to_token(index) or "" for index in ids]

    def decode(self, ids: Sequence[int]) -> str:
        runs = ((real, list(run)) for real, run in groupby(ids, lambda index: index >= 0))
        return "".join(
            self.backend.decode(run, skip_special_tokens=False) if real else _VECTOR * len(run) for real, run in runs
        )

    @cached_property
    def token_texts(self) -> list[str]:
        """The decoded text of each token in the vocabulary. A special token has an empty text."""
        return self.backend.decode_batch([[index] for index in range(self.backend.get_vocab_size())])

    @cached_property
    def whole_words(self) -> dict[int, str]:
        """The tokens that are whole alphabetic words, by id. Encoding a space and the word gives that token back."""
        words = {index: text.strip() for index, text in enumerate(self.token_texts) if text.strip().isalpha()}
        again = self.encode([f" {word}" for word in words.values()])
        return {index: word for (index, word), ids in zip(words.items(), again, strict=True) if ids == [index]}

    def _as_text(self, ids: list[int]) -> list[int]:
        if self.spelled.keys().isdisjoint(ids):
            return ids
        return [piece for index in ids for piece in self.spelled.get(index, [index])]


def _read_backend(folder: Path, name: str) -> "tokenizers.Tokenizer":
    import tokenizers

    if not any(list(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")):
        raise JaxpromptError(f"{name} has no tokenizer files. Save its tokenizer into the same folder.")
    try:
        if (folder / "tokenizer.json").exists():
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Importing transformers takes over a second, so it is imported only for vocabularies in an older format.
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise JaxpromptError(f"The tokenizer of {name} cannot be read: {error}") from None


def _mask_token(folder: Path) -> str | None:
    path = folder / "tokenizer_config.json"
    token = read_json(path).get("mask_token") if path.exists() else None
    return token["content"] if isinstance(token, dict) else token
