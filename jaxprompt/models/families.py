"""Hugging Face's model families: each is a config translation and a table of weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxprompt.models.config import Config


@dataclass(frozen=True)
class Family:
    translate: Callable[[Mapping[str, Any]], Config]
    architecture: str
    """The transformers class that has an MLM head."""
    prefix: str
    layers: str
    block_names: Mapping[str, str]
    head_names: Mapping[str, str]
    mask_token: str

    def checkpoint_name(self, name: str) -> str:
        """Where transformers keeps our parameter `name`."""
        if match := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
            return f"{self.prefix}.{self.layers}.{match[1]}.{_rename(match[2], self.block_names)}"
        group, rest = name.split(".", 1)
        if group == "embeddings":
            return f"{self.prefix}.embeddings.{_rename(rest, _EMBEDDING_NAMES)}"
        return _rename(rest, self.head_names)


def _rename(name: str, table: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return table[name] if name in table else f"{table[module]}.{leaf}"


def _bert_config(raw: Mapping[str, Any], position_offset: int = 0) -> Config:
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
    return replace(_bert_config(raw, position_offset=raw.get("pad_token_id", 1) + 1), head_activation="gelu")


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
    "words": "word_embeddings.weight",
    "positions": "position_embeddings.weight",
    "types": "token_type_embeddings.weight",
    "norm": "LayerNorm",
}

_BERT = Family(
    translate=_bert_config,
    architecture="BertForMaskedLM",
    prefix="bert",
    layers="encoder.layer",
    block_names={
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    head_names={
        "dense": "cls.predictions.transform.dense",
        "norm": "cls.predictions.transform.LayerNorm",
        "decoder": "cls.predictions.decoder.weight",
        "bias": "cls.predictions.bias",
    },
    mask_token="[MASK]",
)

_ROBERTA = replace(
    _BERT,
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

_DISTILBERT = Family(
    translate=_distilbert_config,
    architecture="DistilBertForMaskedLM",
    prefix="distilbert",
    layers="transformer.layer",
    block_names={
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    head_names={
        "dense": "vocab_transform",
        "norm": "vocab_layer_norm",
        "decoder": "vocab_projector.weight",
        "bias": "vocab_projector.bias",
    },
    mask_token="[MASK]",
)

FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, architecture="XLMRobertaForMaskedLM"),
    "distilbert": _DISTILBERT,
}
