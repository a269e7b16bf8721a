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
from jaxprompt.data.facts import read_prompts
from jaxprompt.data.label_sets import SetRule
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.api_scorer import ApiScorer
from jaxprompt.methods.author import Author
from jaxprompt.methods.auto import Auto
from jaxprompt.methods.blend import Blend
from jaxprompt.methods.committee import Committee, Member
from jaxprompt.methods.component import ENSEMBLE_SLOT, PROCEDURE_SLOT
from jaxprompt.methods.composition import COMPONENTS, compose
from jaxprompt.methods.endpoint import Endpoint
from jaxprompt.methods.ensemble import Ensemble
from jaxprompt.methods.evidence import Linear
from jaxprompt.methods.features import is_prompted
from jaxprompt.methods.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import Memory
from jaxprompt.methods.pada import DomainPrompter
from jaxprompt.methods.prober import Prober
from jaxprompt.methods.procedures import Pada, Spans
from jaxprompt.methods.scorer import Scorer, Task
from jaxprompt.methods.span_scorer import SpanScorer
from jaxprompt.models import Source, locate
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.prompts.template import parse_template
from jaxprompt.tasks import backbones
from jaxprompt.tasks.migrations import migrate
from jaxprompt.tasks.options import MACHINE_OPTIONS, Options, Writing, check_options
from jaxprompt.tasks.prompting import given_words, words_in_order
from jaxprompt.tasks.saving import damaged, read_folder
from jaxprompt.tasks.tensors import memory_map, to_safetensors

_ANSWERERS: dict[type, type[Learner]] = {Spans: SpanScorer, Pada: DomainPrompter}
_BEHIND_AN_API = "api"
_PIN = itemgetter("name", "revision", "fingerprint")
_TRAINING_OPTIONS = [
    field.name for field in fields(Options) if field.name not in ("model", "method", "words", *MACHINE_OPTIONS)
]
_WRITING_OPTIONS = [field.name for field in fields(Writing)]


def describe(
    kind: str, learner: Scorer, options: dict[str, Any], columns: dict[str, str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the content of each of the other files."""
    task, memory, model = learner.task, learner.memory, learner.members[0]
    if isinstance(model, Learner):
        pinned = backbones.pin(model)
    elif isinstance(model, ApiScorer):
        pinned = {"name": model.endpoint.model, "revision": None, "fingerprint": _BEHIND_AN_API}
    else:
        raise JaxpromptError(
            "Saved probabilities and label models cannot be saved. Co-train a small model, and save that."
        )
    parts = {"weights": to_safetensors(learner.changes)}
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
    if isinstance(learner, Author) and kind == "generator":
        manifest["members"] = [{"template": template.text, "words": None} for template in learner.templates]
    elif isinstance(learner, Committee):
        manifest["members"] = [{"template": own.task.template.text, "words": own.task.words} for own in learner.members]
    elif isinstance(learner, Blend):
        manifest |= _describe_blend(learner, options)
    return manifest, parts


def restore(
    folder: Path, moved: Sequence[str | os.PathLike[str]], mmap: bool, machine: Options, kind: str
) -> tuple[Scorer, dict[str, Any], dict[str, str]]:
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
        changes, memory = load_file(paths["weights"]), None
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
            head, explanation = Linear(changes[CLASS_VECTORS].T, changes[CLASS_BIASES]), dict(manifest["explanation"])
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

    def whole(model: Scorer) -> Scorer:
        settings = method.filling(ENSEMBLE_SLOT)
        scorer = Committee(model, settings, members) if isinstance(settings, Ensemble) and kind != "probe" else model
        scorer.adopt(model.placement.put(changes), memory)
        return scorer

    if machine.endpoint:
        remote = ApiScorer(task, Endpoint(machine.endpoint, name, machine.concurrency))
        return whole(remote), options | {"model": name}, columns

    sources = list(map(locate, moved))
    if isinstance(method.framing, Auto):
        found = [
            backbones.find_again(folder, own, sources, partial(Learner, task=job), machine, alone=len(readers) == 1)
            for own, job in readers
        ]
        for reader, saved_reader in zip(found, manifest["readers"], strict=True):
            reader.sentence_modules = read_sentence_modules(reader.source) if saved_reader["sentence_modules"] else None
        if strangers := [source.name for source in sources if source not in [reader.source for reader in found]]:
            raise JaxpromptError(f"{strangers[0]} is none of the backbones that {folder} was trained from.")
        return (
            Blend(task, found, head, explanation),
            options | {"model": found[0].source.name if named else None},
            columns,
        )

    def make(source: Source) -> Learner:
        if kind == "generator":
            return Author(source, task, [own.template for own in members])
        if kind == "probe":
            return Prober(source, task, read_prompts(options["template"]))
        return _ANSWERERS.get(type(method.filling(PROCEDURE_SLOT)), Learner)(source, task)

    learner = backbones.find_again(folder, pinned, sources, make, machine)
    return whole(learner), options | {"model": learner.source.name}, columns


def _describe_blend(blend: Blend, options: dict[str, Any]) -> dict[str, Any]:
    sets, words = blend.task.sets, given_words(Options(words=options["words"]))
    return {
        "readers": [
            {
                "backbone": backbones.pin(reader),
                "prompted": is_prompted(reader),
                "sentence_modules": reader.sentence_modules is not None,
                "template": reader.task.template.text,
                "max_length": reader.task.max_length,
            }
            for reader in blend.readers
        ],
        "label_sets": sets and asdict(sets),
        "explanation": blend.explanation,
        "words": words and list(words_in_order(words, blend.task.classes).values()),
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
