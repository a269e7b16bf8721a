"""Writing a classifier as a folder that PyTorch's transformers loads."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jaxprompt.data.atomic import partial_path, require_writable
from jaxprompt.engine.placement import to_host
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.scorer import Scorer
from jaxprompt.models.encoder import parameter_shapes
from jaxprompt.models.source import TOKENIZER_FILES
from jaxprompt.prompts.template import Field, Marker, Piece


def check_export_destination(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise JaxpromptError(f"{folder} is not empty. Export into a new or empty folder.")
    require_writable(folder.resolve().parent)


def export(learner: Scorer, folder: Path) -> None:
    if learner.members != [learner]:
        raise JaxpromptError("An ensemble cannot be exported. Distil it into one model with the method 'pet'.")
    if not isinstance(learner, Learner) or learner.source.family.architecture is None:
        raise JaxpromptError("Only BERT, RoBERTa, XLM-R, DistilBERT, MPNet and DeBERTa-v3 models can be exported.")
    for part in learner.task.method:
        if not part.only_trains:
            raise JaxpromptError(
                f"A model made with {part.name!r} cannot be exported: transformers has no place for what it adds."
            )
    params = {name: to_host(array) for name, array in sorted(learner.params().items())}
    if not learner.placement.writes_files:
        return
    check_export_destination(folder)
    folder = folder.resolve()
    partial = partial_path(folder.parent)
    partial.mkdir(parents=True)
    try:
        _write(learner, params, partial)
        if folder.exists():  # it may be someone's working directory, so it must stay the same folder
            for file in list(partial.iterdir()):
                shutil.move(file, folder)
        else:
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(learner: Learner, params: dict[str, np.ndarray], folder: Path) -> None:
    source, config = learner.source, learner.backbone.config
    family = source.family
    weights = {family.checkpoint_name(name, config): params[name] for name in parameter_shapes(config)}
    head = {name.removeprefix("head."): array for name, array in params.items() if name.startswith("head.")}
    (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))
    (folder / "head.safetensors").write_bytes(save(head))

    architecture = str(family.architecture).replace("ForMaskedLM", "ForMaskedLM" if config.mlm_head else "Model")
    raw = {
        key: value
        for key, value in source.raw_config.items()
        if key not in ("torch_dtype", "_name_or_path", "auto_map")
    }
    (folder / "config.json").write_text(
        json.dumps(raw | {"architectures": [architecture], "dtype": "float32"}, indent=2)
    )
    (folder / "prompt.json").write_text(json.dumps(_prompt(learner), indent=2))
    tokenizer_folder = source.tokenizer_folder()
    for name in TOKENIZER_FILES:
        if (tokenizer_folder / name).exists():
            shutil.copyfile(tokenizer_folder / name, folder / name)
    for name in ("classify.py", "README.md"):
        (folder / name).write_bytes((files("jaxprompt.tasks") / "exported" / name).read_bytes())


def _prompt(learner: Learner) -> dict[str, Any]:
    """The template as data, its literal text already tokenised, so that no user text becomes code."""
    tokenizer, filler = learner.tokenizer, learner.filler

    def piece(part: Piece) -> dict[str, Any]:
        if isinstance(part, Field):
            return {
                "field": part.name,
                "filters": part.filters,
                "space": part.after_space,
                "max_tokens": part.max_tokens,
            }
        if isinstance(part, str):
            return {"ids": filler.literals[part]}
        return {"mask": tokenizer.mask} if part is Marker.MASK else {"ids": tokenizer.separator, "separator": True}

    return {
        "template": learner.task.template.text,
        "classes": learner.task.classes,
        "words": learner.task.words,
        "pieces": [{"ids": tokenizer.start}, *map(piece, learner.task.template.pieces), {"ids": tokenizer.end}],
        "passes": learner.passes,
        "room": filler.room(max(map(sum, learner.passes))),
        "spelled": tokenizer.spelled,
    }
