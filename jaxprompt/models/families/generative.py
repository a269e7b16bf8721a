"""GPT-2 and Llama, which are causal, and T5 and BART, which have an encoder and a decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprompt.models.config import Config
from jaxprompt.models.families.family import Family, Stack, require

_PLAIN = Config(position_offset=0, token_types=0)
_PARTS = ("query", "key", "value", "output")
_HEAD = {"decoder": "lm_head.weight"}


def _attention(ours: str, theirs: str, *names: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{name}" for part, name in zip(_PARTS, names, strict=True)}


def _gpt2_config(raw: Mapping[str, Any]) -> Config:
    require(
        raw.get("scale_attn_weights", True) and not raw.get("scale_attn_by_inverse_layer_idx"),
        "non-standard attention scaling",
    )
    return replace(
        _PLAIN,
        kind="causal",
        vocabulary=raw["vocab_size"],
        width=raw["n_embd"],
        depth=raw["n_layer"],
        heads=raw["n_head"],
        mlp_width=raw.get("n_inner") or 4 * raw["n_embd"],
        max_length=raw["n_positions"],
        epsilon=raw.get("layer_norm_epsilon", 1e-5),
        activation=raw.get("activation_function", "gelu_new"),
        dropout=raw.get("resid_pdrop", 0.1),
        attention_dropout=raw.get("attn_pdrop", 0.1),
        attention_output_dropout=raw.get("resid_pdrop", 0.1),
        pre_norm=True,
    )


def _gpt2_weight(name: str, stored: np.ndarray, config: Config) -> np.ndarray:
    """Convert a GPT-2 weight. Its matrices are stored as `[inputs, outputs]`, with query, key and value fused."""
    if not name.startswith("layers."):
        return stored
    part = name.split(".")[-2]
    return np.ascontiguousarray(np.array_split(stored.T, 3)[_PARTS.index(part)] if part in _PARTS[:3] else stored.T)


def _llama_config(raw: Mapping[str, Any]) -> Config:
    rotary = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    require(rotary.get("rope_type", rotary.get("type", "default")) == "default", "scaled rotary positions")
    require(not raw.get("attention_bias") and not raw.get("mlp_bias"), "biases")
    return replace(
        _PLAIN,
        kind="causal",
        vocabulary=raw["vocab_size"],
        width=raw["hidden_size"],
        depth=raw["num_hidden_layers"],
        heads=raw["num_attention_heads"],
        key_heads=raw.get("num_key_value_heads"),
        head_width=raw.get("head_dim"),
        mlp_width=raw["intermediate_size"],
        max_length=raw["max_position_embeddings"],
        epsilon=raw.get("rms_norm_eps", 1e-6),
        activation=raw.get("hidden_act", "silu"),
        dropout=0.0,
        attention_dropout=raw.get("attention_dropout", 0.0),
        attention_output_dropout=0.0,
        tied_decoder=raw.get("tie_word_embeddings", False),
        positions="rotary",
        rotary_base=float(rotary.get("rope_theta") or raw.get("rope_theta", 10_000)),
        pre_norm=True,
        rms_norm=True,
        gated=True,
        bias=False,
    )


def _t5_config(raw: Mapping[str, Any]) -> Config:
    mlp, rate = raw.get("feed_forward_proj", "relu"), raw.get("dropout_rate", 0.1)
    scaled = raw.get("scale_decoder_outputs", raw.get("tie_word_embeddings", True))
    return replace(
        _PLAIN,
        kind="encoder-decoder",
        vocabulary=raw["vocab_size"],
        width=raw["d_model"],
        depth=raw["num_layers"] + (raw.get("num_decoder_layers") or raw["num_layers"]),
        encoder_depth=raw["num_layers"],
        heads=raw["num_heads"],
        head_width=raw["d_kv"],
        mlp_width=raw["d_ff"],
        max_length=raw.get("n_positions", 512),
        epsilon=raw.get("layer_norm_epsilon", 1e-6),
        activation="gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-"),
        dropout=rate,
        attention_dropout=rate,
        attention_output_dropout=rate,
        # T5 versions that do not scale their output have untied output embeddings, whatever a newer config says.
        tied_decoder=scaled,
        output_scale=raw["d_model"] ** -0.5 if scaled else 1.0,
        scale=1.0,
        positions="buckets",
        relative_buckets=raw.get("relative_attention_num_buckets", 32),
        relative_distance=raw.get("relative_attention_max_distance", 128),
        pre_norm=True,
        rms_norm=True,
        gated=mlp.startswith("gated-"),
        bias=False,
    )


def _t5_stack(half: str, mlp: int) -> Stack:
    names = _attention("attention", "layer.0.SelfAttention", *"qkvo") | _attention(
        "cross", "layer.1.EncDecAttention", *"qkvo"
    )
    names |= {
        ours: f"layer.{mlp}.DenseReluDense.{theirs}"
        for ours, theirs in (("expand", "wi_1"), ("gate", "wi_0"), ("contract", "wo"))
    }
    names |= {
        ours: f"layer.{at}.layer_norm" for ours, at in (("attention_norm", 0), ("cross_norm", 1), ("mlp_norm", mlp))
    }
    return Stack(f"{half}.block", names | {"final_norm": f"/{half}.final_layer_norm"})


def _bart_config(raw: Mapping[str, Any]) -> Config:
    alike = all(raw[f"encoder_{key}"] == raw[f"decoder_{key}"] for key in ("attention_heads", "ffn_dim"))
    require(alike, "a decoder whose heads or MLP width differ from the encoder's")
    return replace(
        _PLAIN,
        kind="encoder-decoder",
        vocabulary=raw["vocab_size"],
        width=raw["d_model"],
        depth=raw["encoder_layers"] + raw["decoder_layers"],
        encoder_depth=raw["encoder_layers"],
        heads=raw["encoder_attention_heads"],
        mlp_width=raw["encoder_ffn_dim"],
        max_length=raw["max_position_embeddings"],
        position_offset=2,
        activation=raw.get("activation_function", "gelu"),
        dropout=raw.get("dropout", 0.1),
        attention_dropout=raw.get("attention_dropout", 0.0),
        attention_output_dropout=raw.get("dropout", 0.1),
        embedding_scale=raw["d_model"] ** 0.5 if raw.get("scale_embedding") else 1.0,
    )


_BART_BLOCK = {
    **_attention("attention", "self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    **_attention("cross", "encoder_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    "attention_norm": "self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "expand": "fc1",
    "contract": "fc2",
    "mlp_norm": "final_layer_norm",
}
_SHARED_WORDS = {r"(en|de)coder\.embed_tokens\.": "shared."}
_T5_RELATIVE = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"

FAMILIES = {
    "gpt2": Family(
        translate=_gpt2_config,
        prefix="transformer",
        stacks=(
            Stack(
                "h",
                _attention("attention", "attn", "c_attn", "c_attn", "c_attn", "c_proj")
                | {"attention_norm": "ln_1", "mlp_norm": "ln_2", "final_norm": "/ln_f"}
                | {"expand": "mlp.c_fc", "contract": "mlp.c_proj"},
            ),
        ),
        embedding_names={"words": "wte.weight", "positions": "wpe.weight"},
        head_names=_HEAD,
        extract=_gpt2_weight,
        unused=r"h\.\d+\.attn\.(masked_)?bias|score\..*",
    ),
    "llama": Family(
        translate=_llama_config,
        prefix="model",
        stacks=(
            Stack(
                "layers",
                _attention("attention", "self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
                | {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "final_norm": "/norm"}
                | {"expand": "mlp.up_proj", "gate": "mlp.gate_proj", "contract": "mlp.down_proj"},
            ),
        ),
        embedding_names={"words": "embed_tokens.weight"},
        head_names=_HEAD,
        unused=r".*rotary_emb\.inv_freq|score\..*",
    ),
    "t5": Family(
        translate=_t5_config,
        prefix="transformer",
        stacks=(_t5_stack("encoder", 1), _t5_stack("decoder", 2)),
        embedding_names={
            "words": "shared.weight",
            "relative": f"encoder.{_T5_RELATIVE}",
            "decoder_relative": f"decoder.{_T5_RELATIVE}",
        },
        head_names=_HEAD,
        mask_token="<extra_id_0>",
        unused=r".*EncDecAttention\.relative_attention_bias\.weight",
        aliases=_SHARED_WORDS | {r"\.wi\.": ".wi_1."},
    ),
    "bart": Family(
        translate=_bart_config,
        prefix="model",
        stacks=(Stack("encoder.layers", _BART_BLOCK), Stack("decoder.layers", _BART_BLOCK)),
        embedding_names={
            "words": "shared.weight",
            "positions": "encoder.embed_positions.weight",
            "norm": "encoder.layernorm_embedding",
            "decoder_positions": "decoder.embed_positions.weight",
            "decoder_norm": "decoder.layernorm_embedding",
        },
        head_names=_HEAD,
        mask_token="<mask>",
        unused=r"final_logits_bias|classification_head\..*|(en|de)coder\.version",  # that bias is never trained
        aliases=_SHARED_WORDS,
    ),
}
