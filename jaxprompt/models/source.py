"""Finding a backbone's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.models.config import Config
from jaxprompt.models.families import FAMILIES, Family, Unsupported
from jaxprompt.models.families.family import require
from jaxprompt.models.ops import ACTIVATIONS

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spm.model",
    "spiece.model",
)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


@dataclass(frozen=True)
class Source:
    """A backbone whose config has been read. Its other files are fetched when they are asked for."""

    name: str
    """A hub name, or an absolute path."""
    revision: str | None
    """The hub's commit; None for a folder."""
    raw_config: dict[str, Any]
    family: Family
    config: Config

    def tokenizer_folder(self) -> Path:
        return self.folder(TOKENIZER_FILES)

    def weights_folder(self) -> Path:
        return self.folder(WEIGHT_FILES)

    def version(self) -> str:
        """What changes whenever the model does: the hub's commit, or a digest of a folder's files."""
        if self.revision is not None:
            return self.revision
        digest = hashlib.sha256()
        for pattern in ("config.json", *TOKENIZER_FILES, *WEIGHT_FILES):
            for path in sorted(Path(self.name).glob(pattern)):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def folder(self, patterns: tuple[str, ...]) -> Path:
        """A local folder with those of the model's files that match `patterns`."""
        return Path(self.name) if self.revision is None else _download(self.name, self.revision, patterns)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Read the config of `model`, a folder or a hub name, and refuse one that cannot be run."""
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    if revision is None and path.is_dir():
        name, folder = str(path.resolve()), path
    elif path.is_file() or isinstance(model, os.PathLike) or name.startswith((".", "/", "~")) or name.endswith("/"):
        raise JaxpromptError(f"There is no model folder at {name}.")
    else:
        folder = _download(name, revision, ("config.json",))
        revision = folder.name
    raw = read_json(folder / "config.json")
    family = FAMILIES.get(raw.get("model_type", ""))
    if family is None:
        raise JaxpromptError(
            f"{name} is a {raw.get('model_type')!r} model, which is not supported. Use one of {listing(FAMILIES)}."
        )
    try:
        config = family.translate(raw)
        require(config.activation in ACTIVATIONS, "the activation")
    except KeyError as error:
        raise JaxpromptError(f"The config.json of {name} has no {error}.") from None
    except Unsupported as error:
        raise JaxpromptError(
            f"{name} is not supported: its config.json asks for {error}, which is not built."
        ) from None
    config = replace(config, tied_decoder=config.tied_decoder and raw.get("tie_word_embeddings", True))
    return Source(name, revision, raw, family, config)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise JaxpromptError(f"{path.parent} is not a model folder: it has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise JaxpromptError(f"{path} is damaged ({error}). Fetch or copy it again.") from None


def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    bars = ExitStack()  # the hub leaves its own open, and they would push later bars down the screen

    class SlowDownloadBar(tqdm):
        """Stays hidden for files that are on disk already."""

        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})
            bars.callback(self.close)

        def refresh(self, *args: Any, **options: Any) -> None:
            if self.format_dict["elapsed"] > 2:
                super().refresh(*args, **options)

    try:
        with bars:
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=SlowDownloadBar)
            )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise JaxpromptError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face hub. "
            f"Check the name, your connection and, for a private model, HF_TOKEN. ({reason})"
        ) from None
