"""BERT and the masked language models that share its layer structure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxprompt.models.config import Config
from jaxprompt.models.families.family import Family, Stack, require


def bert_config(raw: Mapping[str, Any], position_offset: int = 0) -> Config:
    """Translate the contents of a BERT-style `config.json` into a `Config`."""
    require(raw.get("position_embedding_type", "absolute") == "absolute", "relative positions")
    require(not raw.get("is_decoder"), "a decoder")
    return Config(
        vocabulary=raw["vocab_size"],
        width=raw["hidden_size"],
        depth=raw["num_hidden_layers"],
        heads=raw["num_attention_heads"],
        mlp_width=raw["intermediate_size"],
        max_length=raw["max_position_embeddings"] - position_offset,
        position_offset=position_offset,
        token_types=raw.get("type_vocab_size", 2),
        epsilon=raw.get("layer_norm_eps", 1e-12),
        activation=raw.get("hidden_act", "gelu"),
        head_activation=raw.get("hidden_act", "gelu"),
        dropout=raw.get("hidden_dropout_prob", 0.1),
        attention_dropout=raw.get("attention_probs_dropout_prob", 0.1),
        attention_output_dropout=raw.get("hidden_dropout_prob", 0.1),
    )


def _roberta_config(raw: Mapping[str, Any]) -> Config:
    return replace(bert_config(raw, position_offset=raw.get("pad_token_id", 1) + 1), head_activation="gelu")


def _mpnet_config(raw: Mapping[str, Any]) -> Config:
    require(
        raw.get("relative_attention_num_buckets", 32) == 32, "a number of buckets for relative positions other than 32"
    )
    return replace(_roberta_config(raw), token_types=0, relative_buckets=32, relative_distance=128)


def _distilbert_config(raw: Mapping[str, Any]) -> Config:
    return Config(
        vocabulary=raw["vocab_size"],
        width=raw["dim"],
        depth=raw["n_layers"],
        heads=raw["n_heads"],
        mlp_width=raw["hidden_dim"],
        max_length=raw["max_position_embeddings"],
        position_offset=0,
        token_types=0,
        epsilon=1e-12,
        activation=raw.get("activation", "gelu"),
        head_activation=raw.get("activation", "gelu"),
        dropout=raw.get("dropout", 0.1),
        attention_dropout=raw.get("attention_dropout", 0.1),
        attention_output_dropout=0.0,
    )


_EMBEDDING_NAMES = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "types": "embeddings.token_type_embeddings.weight",
    "norm": "embeddings.LayerNorm",
}

BERT = Family(
    translate=bert_config,
    architecture="BertForMaskedLM",
    prefix="bert",
    stacks=(
        Stack(
            "encoder.layer",
            {
                "attention.query": "attention.self.query",
                "attention.key": "attention.self.key",
                "attention.value": "attention.self.value",
                "attention.output": "attention.output.dense",
                "attention_norm": "attention.output.LayerNorm",
                "expand": "intermediate.dense",
                "contract": "output.dense",
                "mlp_norm": "output.LayerNorm",
            },
        ),
    ),
    embedding_names=_EMBEDDING_NAMES,
    head_names={
        "dense": "cls.predictions.transform.dense",
        "norm": "cls.predictions.transform.LayerNorm",
        "decoder": "cls.predictions.decoder.weight",
        "bias": "cls.predictions.bias",
    },
    mask_token="[MASK]",
)

_ROBERTA = replace(
    BERT,
    translate=_roberta_config,
    architecture="RobertaForMaskedLM",
    prefix="roberta",
    head_names={
        "dense": "lm_head.dense",
        "norm": "lm_head.layer_norm",
        "decoder": "lm_head.decoder.weight",
        "bias": "lm_head.bias",
    },
    mask_token="<mask>",
)

_MPNET = replace(
    _ROBERTA,
    translate=_mpnet_config,
    architecture="MPNetForMaskedLM",
    prefix="mpnet",
    stacks=(
        Stack(
            "encoder.layer",
            {
                **BERT.stacks[0].names,
                **{f"attention.{part}": f"attention.attn.{part[0]}" for part in ("query", "key", "value", "output")},
                "attention_norm": "attention.LayerNorm",
            },
        ),
    ),
    embedding_names=_EMBEDDING_NAMES | {"relative": "encoder.relative_attention_bias.weight"},
)

_DISTILBERT = Family(
    translate=_distilbert_config,
    architecture="DistilBertForMaskedLM",
    prefix="distilbert",
    stacks=(
        Stack(
            "transformer.layer",
            {
                "attention.query": "attention.q_lin",
                "attention.key": "attention.k_lin",
                "attention.value": "attention.v_lin",
                "attention.output": "attention.out_lin",
                "attention_norm": "sa_layer_norm",
                "expand": "ffn.lin1",
                "contract": "ffn.lin2",
                "mlp_norm": "output_layer_norm",
            },
        ),
    ),
    embedding_names=_EMBEDDING_NAMES,
    head_names={
        "dense": "vocab_transform",
        "norm": "vocab_layer_norm",
        "decoder": "vocab_projector.weight",
        "bias": "vocab_projector.bias",
    },
    mask_token="[MASK]",
)

FAMILIES = {
    "bert": BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, architecture="XLMRobertaForMaskedLM"),
    "mpnet": _MPNET,
    "distilbert": _DISTILBERT,
}
