"""Converting the manifest of an older format to the current format, so that its model predicts as before."""

from typing import Any

from jaxprompt.prompts.template import parse_template


def migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest in the current format."""
    for number, convert in enumerate((_from_format_1, _from_format_2), 1):
        if manifest["format"] <= number:
            manifest = convert(manifest)
    return manifest


def _from_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest from format 2, in which `auto` truncated long texts and had no n-grams."""
    return manifest | {"features": {"windows": 1, "edges": False, "ngrams": 0}} if "readers" in manifest else manifest


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest from format 1.

    In that format, sentence encoders were always mean-pooled, and a single label word was repeated at each of several
    adjacent masks.
    """

    def with_word_at_each_mask(prompt: dict[str, Any]) -> dict[str, Any]:
        template = parse_template(prompt["template"])
        if template.masks < 2 or not template.masks_are_adjacent or not prompt["words"]:
            return prompt
        words = [
            [word if word.split()[1:] else " ".join([word] * template.masks) for word in choices]
            for choices in prompt["words"]
        ]
        return prompt | {"words": words}

    manifest = manifest | _predictor_entries(manifest)
    if "readers" in manifest:
        return manifest | {"readers": [reader | {"sentence_modules": False} for reader in manifest["readers"]]}
    members = {"members": list(map(with_word_at_each_mask, manifest["members"]))} if "members" in manifest else {}
    return with_word_at_each_mask(manifest) | members


def _predictor_entries(manifest: dict[str, Any]) -> dict[str, str]:
    """Return the entries that name the predictor, which format 1 left to be inferred from the kind and the method."""
    methods = {part["name"] for part in manifest["method"]}
    by_kind = {"generator": "text-generator", "probe": "fact-ranker", "ner": "span-tagger"}
    single = "api" if manifest["backbone"]["fingerprint"] == "api" else "prompt-model"
    if manifest["kind"] in by_kind:
        return {"predictor": by_kind[manifest["kind"]]}
    if "ensemble" in methods:
        return {"predictor": "ensemble", "member_predictor": single}
    return {"predictor": "stacked-probe" if "auto" in methods else "domain-prompter" if "pada" in methods else single}
