"""DeBERTa versions 1 and 3, for fine-tuning only. Their pre-training heads differ from BERT's and are not loaded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprompt.models.config import Config
from jaxprompt.models.families.family import Stack, require
from jaxprompt.models.families.masked import BERT, bert_config


def _config(raw: Mapping[str, Any]) -> Config:
    first, terms = raw["model_type"] == "deberta", raw.get("pos_att_type") or ""
    require(
        bool(raw.get("relative_attention")) and "c2p" in terms and "p2c" in terms,
        "position terms other than relative c2p and p2c",
    )
    require(not raw.get("position_biased_input", True), "absolute positions")
    require(first or bool(raw.get("share_att_key")), "unshared position projections")
    require(not raw.get("conv_kernel_size") and not raw.get("talking_head"), "a convolution or talking heads")
    config, distance = bert_config(raw), raw.get("max_relative_positions", -1)
    return replace(
        config,
        positions="disentangled",
        token_types=raw.get("type_vocab_size", 0),
        epsilon=raw.get("layer_norm_eps", 1e-7),
        scale=(3 * config.head_size) ** -0.5,
        relative_buckets=0 if first else max(raw.get("position_buckets", 0), 0),
        relative_distance=distance if distance > 0 else config.max_length,
        relative_norm="layer_norm" in raw.get("norm_rel_ebd", ""),
        position_projections=first,
        key_bias=not first,
    )


def _unfuse(name: str, stored: np.ndarray, config: Config) -> np.ndarray:
    """Extract a query, key or value matrix from version 1's fused weight, which groups the three by head."""
    for at, part in enumerate(("query", "key", "value")):
        if name.endswith(f".{part}.weight"):
            return stored.reshape(config.heads, 3, -1, config.width)[:, at].reshape(-1, config.width)
    return stored


def _stack(names: Mapping[str, str]) -> tuple[Stack]:
    attention_names = {f"attention.{ours}": f"attention.self.{theirs}" for ours, theirs in names.items()}
    return (Stack("encoder.layer", {**BERT.stacks[0].names, **attention_names}),)


_THIRD = replace(
    BERT,
    translate=_config,
    prefix="deberta",
    stacks=_stack({part: f"{part}_proj" for part in ("query", "key", "value")}),
    embedding_names={
        **BERT.embedding_names,
        "relative": "encoder.rel_embeddings.weight",
        "relative_norm": "encoder.LayerNorm",
    },
    head_names=None,
    architecture="DebertaV2ForMaskedLM",
    unused=r"(lm|mask)_predictions\..*|embeddings\.position_embeddings\.weight|config",
)
_FIRST = replace(
    _THIRD,
    stacks=_stack(
        dict.fromkeys(("query", "key", "value"), "in_proj")
        | {"query.bias": "q_bias", "value.bias": "v_bias", "position_query": "pos_q_proj", "position_key": "pos_proj"}
    ),
    architecture=None,
    extract=_unfuse,
)

FAMILIES = {"deberta": _FIRST, "deberta-v2": _THIRD}
