"""A model of any kind as the contents of a saved folder, and back."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from jaxprompt import KINDS, __version__
from jaxprompt.data.schema.facts import read_prompts
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.component import ENSEMBLE_SLOT, PROCEDURE_SLOT
from jaxprompt.methods.core.composition import COMPONENTS, compose
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.methods.core.memory import Memory
from jaxprompt.models import Source, locate
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.options import MACHINE_OPTIONS, Options, Writing, check_options
from jaxprompt.persistence.folder import damaged, read_folder
from jaxprompt.persistence.migrations import migrate
from jaxprompt.persistence.tensors import memory_map, to_safetensors
from jaxprompt.predictors import backbones
from jaxprompt.predictors.api import ApiPredictor
from jaxprompt.predictors.base import Predictor, Task
from jaxprompt.predictors.endpoint import Endpoint
from jaxprompt.predictors.ensemble import EnsemblePredictor, Member
from jaxprompt.predictors.ensemble_rules import Ensemble
from jaxprompt.predictors.fact_ranker import FactRanker
from jaxprompt.predictors.features import is_prompted
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.span_tagger import SpanTagger
from jaxprompt.predictors.stacked_probe import StackedProbe
from jaxprompt.predictors.text_generator import TextGenerator
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies.auto.probes import LinearHead
from jaxprompt.strategies.auto.settings import Auto
from jaxprompt.strategies.pada import DomainPrompter
from jaxprompt.strategies.procedures import Pada, Spans
from jaxprompt.strategies.prompting import given_words, words_in_order

_ANSWERERS: dict[type, type[PromptModel]] = {Spans: SpanTagger, Pada: DomainPrompter}
_BEHIND_AN_API = "api"
_PIN = itemgetter("name", "revision", "fingerprint")
_TRAINING_OPTIONS = [
    field.name for field in fields(Options) if field.name not in ("model", "method", "words", *MACHINE_OPTIONS)
]
_WRITING_OPTIONS = [field.name for field in fields(Writing)]


def describe(
    kind: str, prompt_model: Predictor, options: dict[str, Any], columns: dict[str, str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the content of each of the other files."""
    task, memory, model = prompt_model.task, prompt_model.memory, prompt_model.members[0]
    if isinstance(model, PromptModel):
        pinned = backbones.pin(model)
    elif isinstance(model, ApiPredictor):
        pinned = {"name": model.endpoint.model, "revision": None, "fingerprint": _BEHIND_AN_API}
    else:
        raise JaxpromptError(
            "Saved probabilities and label models cannot be saved. Co-train a small model, and save that."
        )
    parts = {"weights": to_safetensors(prompt_model.trained_params)}
    if memory is not None:
        examples = {
            "rows": memory.rows,
            "labels": memory.labels.tolist(),
            "ids": memory.ids.tolist(),
            "next_id": memory.next_id,
        }
        parts |= {"examples": json.dumps(examples).encode(), "store": to_safetensors(memory.arrays)}
    manifest = {
        "kind": kind,
        "jaxprompt_version": __version__,
        "contains_training_texts": memory is not None,
        "backbone": pinned,
        "method": [{"name": part.name, "settings": asdict(part)} for part in task.method.components],
        "template": task.template.text,
        "classes": task.classes,
        "words": task.words,
        "max_length": task.max_length,
        "columns": columns,
        "options": {name: _plain(options[name]) for name in _saved_options(kind)},
    }
    if isinstance(prompt_model, TextGenerator) and kind == "generator":
        manifest["members"] = [{"template": template.text, "words": None} for template in prompt_model.templates]
    elif isinstance(prompt_model, EnsemblePredictor):
        manifest["members"] = [
            {"template": own.task.template.text, "words": own.task.words} for own in prompt_model.members
        ]
    elif isinstance(prompt_model, StackedProbe):
        manifest |= _describe_blend(prompt_model, options)
    return manifest, parts


def restore(
    folder: Path, moved: Sequence[str | os.PathLike[str]], mmap: bool, machine: Options, kind: str
) -> tuple[Predictor, dict[str, Any], dict[str, str]]:
    """The inverse of `describe`."""
    manifest, paths = read_folder(folder)
    if (saved_kind := str(manifest.get("kind", kind))) != kind:
        cure = f"Open it with {_opened_by(saved_kind)}." if saved_kind in KINDS else "Upgrade jaxprompt."
        raise JaxpromptError(f"{folder} is a {_called(saved_kind)}, and not a {_called(kind)}. {cure}")
    try:
        manifest = migrate(manifest)
        pinned, columns = dict(manifest["backbone"]), dict(manifest["columns"])
        name, _, fingerprint = _PIN(pinned)
        if unknown := [part["name"] for part in manifest["method"] if part["name"] not in COMPONENTS]:
            raise JaxpromptError(
                f"{folder} uses the method {unknown[0]!r}, which this version lacks. Upgrade jaxprompt or, "
                "if the method is your own, import the file that registers it."
            )
        parts = [COMPONENTS[part["name"]](**part["settings"]) for part in manifest["method"]]
        classes, method = tuple(manifest["classes"]), compose(parts)
        members = [
            Member(parse_template(own["template"]), own["words"] and tuple(map(tuple, own["words"])))
            for own in manifest.get("members", [manifest])
        ]
        each = [own.words and dict(zip(classes, own.words, strict=True)) for own in members]
        words = each if each[0] and each[1:] else each[0]
        task = Task(
            method,
            members[0].template,
            classes,
            members[0].words,
            int(manifest["max_length"]),
            int(manifest["options"]["seed"]),
        )
        trained_params, memory = load_file(paths["weights"]), None
        if any(part.keeps_examples for part in parts):
            saved, arrays = (
                json.loads(paths["examples"].read_bytes()),
                (memory_map if mmap else load_file)(paths["store"]),
            )
            memory = Memory(saved["rows"], np.array(saved["labels"]), np.array(saved["ids"]), saved["next_id"], arrays)
        options = {key: manifest["options"][key] for key in _saved_options(kind)} | {"method": parts, "words": words}
        if isinstance(method.framing, Auto):
            readers = [
                (_PIN(own["backbone"]) and own["backbone"], _reader_task(task, own)) for own in manifest["readers"]
            ]
            task = replace(task, words=None, sets=manifest["label_sets"] and SetRule(**manifest["label_sets"]))
            head, explanation = (
                LinearHead(trained_params[CLASS_VECTORS].T, trained_params[CLASS_BIASES]),
                dict(manifest["explanation"]),
            )
            named = manifest["model_was_named"]
    except JaxpromptError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder, f"its manifest has a missing or wrong entry ({error})") from None

    check_options(machine)
    if (fingerprint == _BEHIND_AN_API) != (machine.endpoint is not None):
        raise JaxpromptError(
            f"{folder} runs here, and sends nothing to a server. Leave out endpoint."
            if machine.endpoint
            else f"{folder} uses the model {name!r} behind an API. Give its address as --endpoint (or endpoint=)."
        )

    def whole(model: Predictor) -> Predictor:
        settings = method.filling(ENSEMBLE_SLOT)
        predictor = (
            EnsemblePredictor(model, settings, members) if isinstance(settings, Ensemble) and kind != "probe" else model
        )
        predictor.set_state(model.placement.put(trained_params), memory)
        return predictor

    if machine.endpoint:
        remote = ApiPredictor(task, Endpoint(machine.endpoint, name, machine.concurrency))
        return whole(remote), options | {"model": name}, columns

    sources = list(map(locate, moved))
    if isinstance(method.framing, Auto):
        found = [
            backbones.find_again(folder, own, sources, partial(PromptModel, task=job), machine, alone=len(readers) == 1)
            for own, job in readers
        ]
        for reader, saved_reader in zip(found, manifest["readers"], strict=True):
            reader.sentence_modules = read_sentence_modules(reader.source) if saved_reader["sentence_modules"] else None
        if strangers := [source.name for source in sources if source not in [reader.source for reader in found]]:
            raise JaxpromptError(f"{strangers[0]} is none of the backbones that {folder} was trained from.")
        return (
            StackedProbe(task, found, head, explanation),
            options | {"model": found[0].source.name if named else None},
            columns,
        )

    def make(source: Source) -> PromptModel:
        if kind == "generator":
            return TextGenerator(source, task, [own.template for own in members])
        if kind == "probe":
            return FactRanker(source, task, read_prompts(options["template"]))
        return _ANSWERERS.get(type(method.filling(PROCEDURE_SLOT)), PromptModel)(source, task)

    prompt_model = backbones.find_again(folder, pinned, sources, make, machine)
    return whole(prompt_model), options | {"model": prompt_model.source.name}, columns


def _describe_blend(stacked: StackedProbe, options: dict[str, Any]) -> dict[str, Any]:
    sets, words = stacked.task.sets, given_words(Options(words=options["words"]))
    return {
        "readers": [
            {
                "backbone": backbones.pin(reader),
                "prompted": is_prompted(reader),
                "sentence_modules": reader.sentence_modules is not None,
                "template": reader.task.template.text,
                "max_length": reader.task.max_length,
            }
            for reader in stacked.readers
        ],
        "label_sets": sets and asdict(sets),
        "explanation": stacked.explanation,
        "words": words and list(words_in_order(words, stacked.task.classes).values()),
        "model_was_named": options["model"] is not None,
    }


def _reader_task(task: Task, saved: dict[str, Any]) -> Task:
    method = compose("cloze" if saved["prompted"] else "finetune")
    return Task(method, parse_template(saved["template"]), task.classes, None, int(saved["max_length"]), task.seed)


def _saved_options(kind: str) -> list[str]:
    return _TRAINING_OPTIONS + _WRITING_OPTIONS * (kind == "generator")


def _called(kind: str) -> str:
    return {"relation": "relation extractor", "typing": "typer of entities", "ner": "tagger"}.get(kind, kind)


def _opened_by(kind: str) -> str:
    return f"{KINDS[kind]}, or `jaxprompt {'generate' if kind == 'generator' else 'predict'}`"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
