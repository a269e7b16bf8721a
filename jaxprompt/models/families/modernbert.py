"""ModernBERT, a pre-norm masked language model with rotary positions and sliding-window attention in most layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxprompt.models.config import Config
from jaxprompt.models.families.family import Family, Stack, require

_FUSED = (("query", "key", "value"), ("gate", "expand"))


def _config(raw: Mapping[str, Any]) -> Config:
    require(not any(raw.get(f"{part}_bias") for part in ("attention", "mlp", "norm", "classifier")), "biases")
    require(raw.get("decoder_bias", True), "a decoder with no bias")
    depth, every = raw["num_hidden_layers"], raw.get("global_attn_every_n_layers", 3)
    kinds = ["sliding_attention" if layer % every else "full_attention" for layer in range(depth)]
    require(raw.get("layer_types", kinds) == kinds, "an irregular pattern of local layers")
    rotary = raw.get("rope_parameters") or {}
    require(all(rope.get("rope_type", "default") == "default" for rope in rotary.values()), "scaled rotary positions")
    whole = rotary.get("full_attention", {}).get("rope_theta") or raw.get("global_rope_theta", 160_000)
    local = rotary.get("sliding_attention", {}).get("rope_theta") or raw.get("local_rope_theta", 10_000)
    return Config(
        vocabulary=raw["vocab_size"],
        width=raw["hidden_size"],
        depth=depth,
        heads=raw["num_attention_heads"],
        mlp_width=raw["intermediate_size"],
        max_length=raw["max_position_embeddings"],
        position_offset=0,
        token_types=0,
        epsilon=raw.get("norm_eps", 1e-5),
        activation=raw.get("hidden_activation", "gelu"),
        head_activation=raw.get("classifier_activation", "gelu"),
        dropout=raw.get("mlp_dropout", 0.0),
        attention_dropout=raw.get("attention_dropout", 0.0),
        attention_output_dropout=raw.get("attention_dropout", 0.0),
        pre_norm=True,
        normed_embeddings=True,
        norm_bias=False,
        bias=False,
        gated=True,
        positions="rotary",
        rotary_base=float(whole),
        local_rotary_base=float(local or whole),
        window=raw.get("local_attention", 128) // 2,
        global_every=every,
    )


def _weight(name: str, stored: np.ndarray, config: Config) -> np.ndarray:
    part = name.split(".")[-2]
    parts = next((fused for fused in _FUSED if part in fused), (part,))
    return np.array_split(stored, len(parts))[parts.index(part)]


FAMILIES = {
    "modernbert": Family(
        translate=_config,
        prefix="model",
        stacks=(
            Stack(
                "layers",
                {f"attention.{part}": "attn.Wqkv" for part in _FUSED[0]}
                | {"attention.output": "attn.Wo", "gate": "mlp.Wi", "expand": "mlp.Wi", "contract": "mlp.Wo"}
                | {"attention_norm": "attn_norm", "mlp_norm": "mlp_norm", "final_norm": "/final_norm"},
            ),
        ),
        embedding_names={"words": "embeddings.tok_embeddings.weight", "norm": "embeddings.norm"},
        head_names={"dense": "head.dense", "norm": "head.norm", "decoder": "decoder.weight", "bias": "decoder.bias"},
        mask_token="[MASK]",
        extract=_weight,
        unused=r"(head|decoder)\..*",
    )
}
