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
    """The location and config of a pretrained model. Its other files are downloaded when they are first needed."""

    name: str
    """The model's name on the hub, or the absolute path of its folder."""
    revision: str | None
    """The commit hash on the hub, or None for a local folder."""
    raw_config: dict[str, Any]
    family: Family
    config: Config

    def tokenizer_folder(self) -> Path:
        return self.folder(TOKENIZER_FILES)

    def weights_folder(self) -> Path:
        return self.folder(WEIGHT_FILES)

    def version(self) -> str:
        """Return a string that changes whenever the model does: its hub commit, or a hash of its folder's files."""
        if self.revision is not None:
            return self.revision
        digest = hashlib.sha256()
        for pattern in ("config.json", *TOKENIZER_FILES, *WEIGHT_FILES):
            for path in sorted(Path(self.name).glob(pattern)):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def folder(self, patterns: tuple[str, ...]) -> Path:
        """Return a local folder that holds the model's files that match `patterns`, downloading them if needed."""
        return Path(self.name) if self.revision is None else _download(self.name, self.revision, patterns)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Read the config of `model`, which is a folder or a hub name. Raise an error if the model is not supported."""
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
        require(config.activation in ACTIVATIONS, f"the activation {config.activation!r}")
    except KeyError as error:
        raise JaxpromptError(f"The config.json of {name} has no {error} entry. Fetch or copy it again.") from None
    except Unsupported as error:
        raise JaxpromptError(
            f"{name} is not supported: its config.json asks for {error}, which jaxprompt does not implement. "
            "Choose another model."
        ) from None
    config = replace(config, tied_decoder=config.tied_decoder and raw.get("tie_word_embeddings", True))
    return Source(name, revision, raw, family, config)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file from a model folder, with a clear error if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise JaxpromptError(f"{path.parent} is not a model folder: it has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise JaxpromptError(f"{path} is damaged ({error}). Fetch or copy it again.") from None


def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    bars = ExitStack()  # huggingface_hub leaves its progress bars open, which would push later bars down the screen

    class SlowDownloadBar(tqdm):
        """A progress bar that appears only after two seconds, so that it stays hidden for cached files."""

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
