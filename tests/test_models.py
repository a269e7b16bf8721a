import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FIXTURES, TEMPLATE, TINY, WORDS, edit_json
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from jaxprompt import JaxpromptError, models, prompts
from jaxprompt.engine.network import Network
from jaxprompt.functional import verbalizer_loss
from jaxprompt.methods.core.heads import WordHead
from jaxprompt.models.layers import affine
from jaxprompt.models.ops import drop_features, fold, product
from jaxprompt.prompts.encoding import Prompt
from jaxprompt.prompts.packing import Shape, pack


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_same_weights(folder):
    jax.tree.map(assert_array_equal, models.load(folder)[1], models.load(TINY)[1])


def test_matches_pytorch():
    reference = json.loads((FIXTURES / "backbone-logits.json").read_text())
    apply, params = models.load(TINY)
    tokens = prompts.encode(TINY, TEMPLATE, ["a fun ride", "a much longer text, which pads the first"])
    assert tokens.ids[0, : len(reference["ids"])].tolist() == reference["ids"]
    assert_allclose(apply(params, tokens)[0, 0, :40], reference["logits"], atol=2e-5)


def test_works_in_a_users_jit_grad_and_pmap():
    apply, params = models.load(TINY)
    tokens = prompts.encode(TINY, TEMPLATE, ["one", "two texts", "three", "and four"], max_length=24)
    word_ids, labels = prompts.word_ids(TINY, ["terrible", "great"]), np.array([0, 1, 1, 0])

    def loss(params, tokens, labels):
        return verbalizer_loss(apply(params, tokens, dropout_key=jax.random.key(0))[:, 0], word_ids, labels).mean()

    @partial(jax.pmap, axis_name="batch", in_axes=(None, 0, 0))
    def mapped(params, tokens, labels):
        return jax.lax.pmean(jax.grad(loss)(params, tokens, labels), "batch")

    whole = jax.jit(jax.grad(loss))(params, tokens, labels)
    split = mapped(params, *jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), (tokens, labels)))
    assert np.abs(whole["layers.0.expand.weight"]).max() > 1e-4
    for name, gradient in whole.items():
        assert_allclose(np.asarray(split[name])[0], gradient, atol=1e-5)


def test_sharded_weights(backbone_copy):
    weights = load_file(backbone_copy / "model.safetensors")
    (backbone_copy / "model.safetensors").unlink()
    places = {key: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, key in enumerate(weights)}
    for shard in set(places.values()):
        save_file({key: value for key, value in weights.items() if places[key] == shard}, backbone_copy / shard)
    (backbone_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_weights(backbone_copy)


def test_old_key_names(backbone_copy):
    def old(key):
        return key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta").removeprefix("roberta.")

    rewrite(backbone_copy, lambda weights: {old(key): value for key, value in weights.items()})
    assert_same_weights(backbone_copy)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_weights_become_float32(backbone_copy, dtype):
    rewrite(backbone_copy, lambda weights: {key: value.astype(dtype) for key, value in weights.items()})
    loaded, original = (models.load(folder)[1]["embeddings.words"] for folder in (backbone_copy, TINY))
    assert_array_equal(loaded, original.astype(dtype).astype(np.float32), strict=True)


def test_an_untied_decoder_is_used(backbone_copy):
    edit_json(backbone_copy / "config.json", tie_word_embeddings=False)
    rewrite(backbone_copy, lambda weights: weights | {"lm_head.decoder.weight": np.zeros((420, 32), np.float32)})
    apply, params = models.load(backbone_copy)
    assert_allclose(apply(params, prompts.encode(TINY, TEMPLATE, ["a"]))[0, 0], params["mlm.bias"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: {k: v for k, v in w.items() if "layer.1.output.dense" not in k},
            r"missing.*layer\.1\.output\.dense",
        ),
        (lambda w: {k: v for k, v in w.items() if "lm_head" not in k}, "no masked-language-model head"),
        (lambda w: w | {"roberta.encoder.layer.3.output.dense.bias": w["lm_head.bias"]}, r"does not explain.*layer\.3"),
        (lambda w: w | {"lm_head.bias": w["lm_head.bias"][:5]}, r"lm_head.bias has shape \(5,\)"),
    ],
)
def test_wrong_weights_are_refused(backbone_copy, change, message):
    rewrite(backbone_copy, change)
    with pytest.raises(JaxpromptError, match=message):
        models.load(backbone_copy)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' model, which is not supported"),
        ({"position_embedding_type": "relative_key"}, "relative positions"),
        ({"hidden_act": "mish"}, "activation"),
    ],
)
def test_unsupported_configs_are_refused(backbone_copy, setting, message):
    edit_json(backbone_copy / "config.json", **setting)
    with pytest.raises(JaxpromptError, match=message):
        models.load(backbone_copy)


def test_missing_or_cut_files_are_named(backbone_copy):
    weights = backbone_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(JaxpromptError, match="damaged"):
        models.load(backbone_copy)
    weights.unlink()
    with pytest.raises(JaxpromptError, match=r"no model\.safetensors"):
        models.load(backbone_copy)
    with pytest.raises(JaxpromptError, match="no model folder"):
        models.load(str(backbone_copy / "absent"))


def test_dropout_has_its_rate_and_no_structure():
    noise = fold(fold(jnp.uint32(7), jnp.arange(8)[:, None]), jnp.arange(128)[None])
    first, second = (np.asarray(drop_features(jnp.ones((8, 128, 256)), 0.1, noise, site)) for site in (1, 2))
    assert abs(first.mean() - 1) < 3e-3
    assert abs((first == 0).mean() - 0.1) < 3e-3
    for other in (second, *(np.roll(first, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_bfloat16_products_stay_bfloat16_in_the_backward_pass():
    left, right = np.random.default_rng(0).normal(size=(2, 2, 3, 4, 8)).astype(np.float32)

    def gradients(precision):
        return jax.grad(lambda *sides: jnp.sin(product("rhqd,rhkd->rhqk", *sides, precision) / 4).sum(), (0, 1))

    assert_allclose(gradients("bfloat16")(left, right), gradients("float32")(left, right), atol=0.03)
    lines = [
        line
        for line in jax.jit(gradients("bfloat16")).lower(left, right).as_text().splitlines()
        if "dot_general" in line
    ]
    assert [line.count("xbf16>") for line in lines] == [2, 2, 2]


@pytest.mark.parametrize("name", ["deberta-v3", "llama", "modernbert"])
def test_long_rows_attend_as_short_ones_do(family, name):
    """A long row's heads are split in two. These families have relative biases, shared keys and a window."""
    backbone = models.read_backbone(models.locate(family(name)), mlm_head=False)
    network, example = Network(backbone.config, WordHead()), (Prompt(list(range(10, 30)), [3]),)
    states = jax.jit(network.states)
    short, long = (states(backbone.params, pack([example], [0], [0], Shape(1, own, 1, 1))) for own in (32, 64))
    assert_allclose(long[:, :20], short[:, :20], atol=1e-5)


def test_the_hubs_bars_are_closed(monkeypatch):
    opened = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, tqdm_class, **__: opened.append(tqdm_class(total=1)) or TINY
    )
    models.locate("some/model")
    assert [bar.disable for bar in opened] == [True]


def test_the_model_maps_over_rows():
    apply, params = models.load(TINY)
    tokens = prompts.encode(TINY, TEMPLATE, ["a fun ride", "dull"])
    assert_allclose(jax.vmap(partial(apply, params))(tokens), apply(params, tokens), atol=1e-5)


@pytest.mark.parametrize("words", ["great", WORDS])
def test_word_ids_take_only_a_list(words):
    with pytest.raises(JaxpromptError, match="must be a list"):
        prompts.word_ids(TINY, words)


@pytest.mark.parametrize("tokens", [1, 5, 32, 70])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_layout_of_a_product_gives_the_same(tokens, precision):
    x, weight = np.random.default_rng(0).integers(-9, 9, (2, 256, 256)).astype(np.float32)
    assert_array_equal(affine(x[:tokens], jnp.asarray(weight, precision), None, precision), x[:tokens] @ weight.T)
