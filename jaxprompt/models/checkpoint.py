"""Reading weights from Hugging Face's safetensors files."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.models.config import Config, Params
from jaxprompt.models.families import Family
from jaxprompt.models.source import Source, read_json
from jaxprompt.models.transformer import parameter_shapes

# Present in many checkpoints and not used here: buffers, tied copies, and other tasks' heads.
_UNUSED = (
    r"embeddings\.(position|token_type)_ids|(pooler|cls|lm_head|classifier|pre_classifier|qa_outputs)\..*|vocab_.*"
)


@dataclass(frozen=True)
class Backbone:
    """A loaded pretrained model, with its source, its config and its weights."""

    source: Source
    config: Config
    params: Params


def read_backbone(
    source: Source,
    mlm_head: bool = True,
    put: Callable[[str, np.ndarray], Array] = lambda name, array: jnp.asarray(array),
) -> Backbone:
    """Load a model's weights in float32. Raise an error if any weight is missing, unexpected or of the wrong shape.

    `put` moves each weight to its devices as soon as it is read, so that no single device has to hold them all.
    """
    from safetensors import SafetensorError, safe_open

    config = replace(source.config, mlm_head=mlm_head)
    shapes, family = parameter_shapes(config), source.family
    if mlm_head and family.head_names is None:
        raise JaxpromptError(
            f"{source.name} cannot fill in a mask, because its language-model head is not supported. "
            "Use it with the method 'finetune', or with load_transformer(..., lm_head=False)."
        )
    wanted = {name: _plain_name(family.checkpoint_name(name, config), family) for name in shapes}
    params = {}
    try:
        with ExitStack() as stack:
            # A memory-mapped file would count towards memory use, in addition to the loaded copy.
            files = [stack.enter_context(safe_open(path, "numpy", backend="pread")) for path in _weight_files(source)]
            stored = {_plain_name(key, family): (file, key) for file in files for key in file.keys()}  # noqa: SIM118
            _check_names(source, wanted, set(stored))
            for name, plain in wanted.items():
                file, key = stored[plain]
                params[name] = put(
                    name, family.extract(name, file.get_tensor(key).astype(np.float32, copy=False), config)
                )
                if params[name].shape != shapes[name]:
                    raise JaxpromptError(
                        f"In {source.name}, {key} has shape {params[name].shape}, but the config says {shapes[name]}."
                    )
    except (SafetensorError, FileNotFoundError) as error:
        raise JaxpromptError(f"The weights of {source.name} are damaged ({error}). Fetch or copy them again.") from None
    return Backbone(source, config, params)


def _weight_files(source: Source) -> list[Path]:
    folder = source.weights_folder()
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    raise JaxpromptError(
        f"{source.name} has no model.safetensors. Pickled weights are never read: "
        "load them with transformers and call save_pretrained to convert them."
    )


def _plain_name(key: str, family: Family) -> str:
    """Normalise a stored weight name.

    Old checkpoints call a norm's parameters gamma and beta, and checkpoints without a head have no prefix.
    """
    key = key.removeprefix(f"{family.prefix}.")
    for pattern, spelling in {r"\.gamma$": ".weight", r"\.beta$": ".bias", **family.aliases}.items():
        key = re.sub(pattern, spelling, key)
    return key


def _check_names(source: Source, wanted: dict[str, str], stored: set[str]) -> None:
    absent = [name for name, key in wanted.items() if key not in stored]
    model, missing = source.name, list(dict.fromkeys(map(wanted.__getitem__, absent)))
    if absent and all(name.startswith("mlm.") for name in absent):
        raise JaxpromptError(
            f"{model} has no masked-language-model head ({listing(missing, 2)} missing), so it cannot fill in a mask. "
            "Use a pre-trained masked LM such as FacebookAI/roberta-base, or the method 'finetune'."
        )
    if missing:
        raise JaxpromptError(f"{model} is missing the weights {listing(missing, 4)}. Fetch or copy it again.")
    unused = re.compile(f"{_UNUSED}|{source.family.unused}")
    if unexpected := sorted(key for key in stored - set(wanted.values()) if not unused.fullmatch(key)):
        raise JaxpromptError(f"{model} has weights that its config does not explain: {listing(unexpected, 4)}.")
