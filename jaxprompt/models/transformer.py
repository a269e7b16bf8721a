"""The language model as an NNX module, and its conversion to and from a flat dictionary of arrays."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxprompt.models.attention import AttentionSide
from jaxprompt.models.blocks import Block, KVCache
from jaxprompt.models.config import AnyArray, Config, ModelInputs, Params, Precision, Tokens
from jaxprompt.models.layers import Embeddings, Linear, Norm, affine, placeholder, value
from jaxprompt.models.ops import ACTIVATIONS, fold

BACKBONE_GROUPS = ("embeddings", "layers", "mlm")
"""The name of each of the backbone's parameters starts with one of these."""
VOCABULARY_TABLES = ("embeddings.words", "mlm.decoder", "mlm.bias")
"""The parameters that have one row per token of the vocabulary."""

# Jitting the block lets all layers share one trace.
_run_block = jax.jit(Block.__call__, static_argnames=("precision", "outputs_only"))
_step_block = jax.jit(Block.step, static_argnames="precision")


class MlmHead(nnx.Module):
    """The language-model head. In a generative model it consists only of the output embedding, `decoder`."""

    def __init__(self, config: Config) -> None:
        masked = config.kind == "masked"
        self.dense = Linear(config.width, config.width, config.bias) if masked else None
        self.norm = Norm(config) if masked else None
        self.decoder = None if config.tied_decoder else placeholder(config.vocabulary, config.width)
        self.bias = placeholder(config.vocabulary) if masked else None


class Transformer(nnx.Module):
    """A masked, causal or encoder-decoder language model, as a Flax NNX module.

    Use `load_transformer` to create one with pretrained weights.
    """

    def __init__(self, config: Config) -> None:
        self.embeddings = Embeddings(config)
        self.layers = nnx.List([Block(config, index) for index in range(config.depth)])
        self.mlm = MlmHead(config) if config.mlm_head else None
        self.config = config

    def __call__(
        self,
        inputs: ModelInputs,
        *,
        word_ids: AnyArray | None = None,
        dropout_key: Array | None = None,
        hidden: bool = False,
        precision: Precision = "float32",
    ) -> Array:
        """Run the model, and return its output at each mask.

        Args:
            inputs: the result of `jaxprompt.prompts.encode`, or one row of it.
            word_ids: the tokens to compute logits for. By default, the whole vocabulary.
            dropout_key: a random key. Dropout is on only if a key is given.
            hidden: whether to return the last hidden states instead of logits.
            precision: the dtype of the matrix products, "float32" or "bfloat16".

        Returns:
            `[rows, masks, vocabulary]` logits, or `[rows, masks, width]` hidden states.
        """
        if inputs.ids.ndim == 1:  # one row, as under `vmap`
            rows = ModelInputs(*(part[None] for part in inputs))
            return self(rows, word_ids=word_ids, dropout_key=dropout_key, hidden=hidden, precision=precision)[0]
        tokens = inputs.tokens
        noise = None if dropout_key is None else token_noise(dropout_key, tokens)
        x = self.embeddings(tokens, noise)
        for index in range(self.config.depth):
            x = self.layer(index, x, tokens, precision, noise, outputs_only=True)
        x = jax.vmap(lambda row, wanted: row[wanted])(x, inputs.outputs)
        return x if hidden else self.word_logits(x, word_ids, precision)

    def flat_params(self) -> Params:
        """Return the weights as a flat dictionary with dotted names, as `models.load` gives them."""
        return dict(zip(parameter_shapes(self.config), jax.tree.leaves(self), strict=True))

    def layer(
        self,
        index: int,
        x: Array,
        tokens: Tokens,
        precision: Precision,
        noise: Array | None = None,
        outputs_only: bool = False,
        prefixes: Array | None = None,
    ) -> Array:
        """Run layer `index` on `x`. With `outputs_only`, the last layer computes only the output positions."""
        layer_noise = None if noise is None else fold(noise, index + 1)
        narrow = outputs_only and index == self.config.depth - 1
        prefix = None if prefixes is None else prefixes[index]
        relative = self.embeddings.relative_table(self.config.decodes(index))
        return _run_block(self.layers[index], x, tokens, layer_noise, precision, narrow, prefix, relative)

    def step(
        self,
        tokens: Tokens,
        caches: list[KVCache],
        write_index: Array,
        visible: Array,
        encoded: Array,
        precision: Precision,
    ) -> tuple[Array, list[KVCache]]:
        """Run new tokens through the decoder, and return their last hidden states and the updated KV caches.

        `Block.step` describes the arguments.
        """
        x, relative = self.embeddings(tokens, None), self.embeddings.relative_table(self.config.encoder_depth > 0)
        longer = []
        for index, layer_cache in enumerate(caches, self.config.encoder_depth):
            new = AttentionSide(x, *map(jnp.asarray, (tokens.sequences, tokens.types, tokens.positions)))
            x, layer_cache = _step_block(
                self.layers[index], new, layer_cache, write_index, visible, encoded, precision, relative
            )
            longer.append(layer_cache)
        return x, longer

    def word_features(self, hidden: Array, precision: Precision) -> Array:
        """Map `[B, M, D]` last hidden states to the features that the head multiplies by the output embeddings."""
        assert self.mlm is not None, "the backbone was loaded without its MLM head"
        if self.mlm.dense is None or self.mlm.norm is None:
            return hidden * self.config.output_scale
        return self.mlm.norm(ACTIVATIONS[self.config.head_activation](self.mlm.dense(hidden, precision)))

    def decoder(self) -> tuple[Array, Array]:
        """Return the `[V, D]` output embeddings and the `[V]` output biases."""
        assert self.mlm is not None, "the backbone was loaded without its MLM head"
        table, bias = (
            (self.embeddings.words if self.mlm.decoder is None else self.mlm.decoder)[...],
            value(self.mlm.bias),
        )
        return table, jnp.zeros(len(table)) if bias is None else bias

    def word_logits(self, hidden: Array, word_ids: AnyArray | None, precision: Precision) -> Array:
        """Map `[B, M, D]` last hidden states to logits for `word_ids`, or for the whole vocabulary if it is None."""
        features, (table, bias) = self.word_features(hidden, precision), self.decoder()
        if word_ids is None:
            return affine(features, table, bias, precision)
        # Label words always use float32: they are few, and small differences between them decide the class.
        return affine(features, table[word_ids], bias[word_ids], "float32")


def token_noise(key: Array, tokens: Tokens) -> Array:
    """Return one random uint32 per token for dropout, derived from the key, the sequence number and the position."""
    return fold(fold(jax.random.bits(key, dtype=jnp.uint32), tokens.sequences), tokens.positions)


@cache
def _skeleton(config: Config) -> tuple[jax.tree_util.PyTreeDef, dict[str, tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten_with_path(Transformer(config))
    # A path's last key is the variable's own `value`.
    return structure, {jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf.shape for path, leaf in leaves}


def parameter_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter, by its dotted name."""
    return _skeleton(config)[1]


def assemble(config: Config, params: Params) -> Transformer:
    """Return a `Transformer` that holds `params`. Entries that do not belong to the backbone are ignored."""
    structure, shapes = _skeleton(config)
    return structure.unflatten(params[name] for name in shapes)


def random_params(config: Config, seed: int = 0, scale: float = 0.02) -> Params:
    """Return random, untrained weights for tests and benchmarks."""
    random = np.random.default_rng(seed)
    return {
        name: jnp.asarray(scale * random.standard_normal(shape, np.float32) + np.float32(name.endswith("norm.weight")))
        for name, shape in parameter_shapes(config).items()
    }
