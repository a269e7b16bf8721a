"""Writing a classifier as a folder that PyTorch's transformers loads."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import singledispatch
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jaxprompt.data.io.atomic import partial_path, require_writable
from jaxprompt.engine.placement import to_host
from jaxprompt.errors import JaxpromptError
from jaxprompt.models.sentence_modules import SentenceModules
from jaxprompt.models.source import TOKENIZER_FILES, WEIGHT_FILES
from jaxprompt.models.transformer import parameter_shapes
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked.features import middle_layer
from jaxprompt.predictors.stacked.probe import StackedProbe
from jaxprompt.prompts.template import Field, Marker, Piece


def check_export_destination(folder: Path) -> None:
    """Raise an error unless `folder` is new or empty, and can be written."""
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise JaxpromptError(f"{folder} is not empty. Export into a new or empty folder.")
    require_writable(folder.resolve().parent)


def export(model: Predictor, folder: Path) -> None:
    """Write the model's weights and a PyTorch script that runs it into `folder`, which must be new or empty."""
    write = _writer(model)
    if not model.placement.writes_files:
        return
    check_export_destination(folder)
    folder = folder.resolve()
    partial = partial_path(folder.parent)
    partial.mkdir(parents=True)
    try:
        write(partial)
        if folder.exists():  # it may be someone's working directory, so it must stay the same folder
            for file in list(partial.iterdir()):
                shutil.move(file, folder)
        else:
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@singledispatch
def _writer(predictor: Predictor) -> Callable[[Path], None]:
    """Check that the predictor can be exported, and return a function that writes it into a folder."""
    raise JaxpromptError("An ensemble or an API cannot be exported. Distil it into one model with the method 'pet'.")


@_writer.register
def _tuned_writer(model: PromptModel) -> Callable[[Path], None]:
    if model.source.family.architecture is None:
        raise JaxpromptError("Only BERT, RoBERTa, XLM-R, DistilBERT, MPNet and DeBERTa-v3 models can be exported.")
    for part in model.task.method:
        if not part.only_trains:
            raise JaxpromptError(
                f"A model made with {part.name!r} cannot be exported: transformers has no place for what it adds."
            )
    params = {name: to_host(array) for name, array in sorted(model.params().items())}
    return lambda folder: _write_tuned(model, params, folder)


@_writer.register
def _probe_writer(stacked: StackedProbe) -> Callable[[Path], None]:
    """Return the writer for a stacked probe. Its models are frozen, so their original weight files are copied."""
    for reader in stacked.readers:
        if reader.source.config.kind != "masked" and not reader.tokenizer.fills_spans:
            raise JaxpromptError(
                f"{reader.source.name} cannot be exported. The only generative models that can are T5 models."
            )

    def write(folder: Path) -> None:
        for at, reader in enumerate(stacked.readers):
            (reader_folder := folder / f"reader-{at}").mkdir()
            _copy(reader.source.weights_folder(), ("config.json", *WEIGHT_FILES), reader_folder)
            _write_prompt(reader, reader_folder)
            modules = reader.sentence_modules or SentenceModules()
            dense = {
                f"{nth}.{part}": getattr(layer, part)
                for nth, layer in enumerate(modules.layers)
                for part in ("weight", "bias")
            }
            (reader_folder / "dense.safetensors").write_bytes(save(dense))
            steps = {"pooling": modules.pooling, "activations": [layer.activation for layer in modules.layers]}
            (reader_folder / "embedding.json").write_text(json.dumps(steps))
        head = {name.removeprefix("head."): to_host(array) for name, array in stacked.as_function()[1].items()}
        (folder / "head.safetensors").write_bytes(save(head))
        facts = {"classes": stacked.task.classes, "readers": len(stacked.readers), "exclusive": not stacked.task.sets}
        (folder / "blend.json").write_text(json.dumps(facts | stacked.settings._asdict(), indent=2))
        (folder / "text_parts.py").write_bytes((files("jaxprompt.predictors.stacked") / "text_parts.py").read_bytes())
        _write_scripts("blend.py", folder)

    return write


def _write_tuned(model: PromptModel, params: dict[str, np.ndarray], folder: Path) -> None:
    source, config = model.source, model.backbone.config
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
    _write_prompt(model, folder)
    _write_scripts("tuned.py", folder)


def _write_prompt(model: PromptModel, folder: Path) -> None:
    (folder / "prompt.json").write_text(json.dumps(_prompt(model), indent=2))
    _copy(model.source.tokenizer_folder(), TOKENIZER_FILES, folder)
    model.tokenizer.backend.save(str(folder / "tokenizer.json"))  # with no padding or truncation of its own


def _write_scripts(classify: str, folder: Path) -> None:
    for ours, theirs in ((classify, "classify.py"), ("prompting.py",) * 2, ("README.md",) * 2):
        (folder / theirs).write_bytes((files("jaxprompt.persistence") / "exported" / ours).read_bytes())


def _copy(source: Path, patterns: Sequence[str], folder: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)


def _prompt(model: PromptModel) -> dict[str, Any]:
    """Return the template as JSON data with its literal text tokenised, so that no user text is written into code."""
    tokenizer, template_encoder = model.tokenizer, model.template_encoder

    def piece(part: Piece) -> dict[str, Any]:
        if isinstance(part, Field):
            if part.keeps != "start":
                raise JaxpromptError("A template that uses the 'keep:' filter cannot be exported. Remove the filter.")
            return {
                "field": part.name,
                "filters": part.filters,
                "space": part.after_space,
                "max_tokens": part.max_tokens,
            }
        if isinstance(part, str):
            return {"ids": template_encoder.literals[part]}
        return {"mask": tokenizer.mask} if part is Marker.MASK else {"ids": tokenizer.separator, "separator": True}

    return {
        "template": model.task.template.text,
        "classes": model.task.classes,
        "words": model.task.words,
        "pieces": [{"ids": tokenizer.start}, *map(piece, model.task.template.pieces), {"ids": tokenizer.end}],
        "passes": model.passes,
        "room": template_encoder.room(max(map(sum, model.passes))),
        "spelled": tokenizer.spelled,
        "middle_layer": middle_layer(model.source.config.depth),
        "generative": tokenizer.kind != "masked",
    }
