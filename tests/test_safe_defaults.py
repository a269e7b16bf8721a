"""Situations in which a fit or a prediction could go wrong in silence."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, TINY, WORDS, edit_json, write_csv
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from jaxprompt import JaxpromptError, PromptClassifier, models, prompts, sweep
from jaxprompt.cli.hosts import Hosts
from jaxprompt.methods import Component, register
from jaxprompt.methods.core import registry
from jaxprompt.methods.core.sentence_encoder import embed_sentences
from jaxprompt.strategies.auto.unlabelled import learn_from_unlabelled

FAST = {"method": "auto:fast=true", "precision": "float32", "verbose": False}


@pytest.fixture(autouse=True)
def _forget_registered_methods(monkeypatch):
    before = set(registry.REGISTERED)
    yield
    for name in set(registry.REGISTERED) - before:
        del registry.REGISTERED[name]


def test_scores_are_not_taken_for_classes():
    with pytest.raises(JaxpromptError, match=r"look like scores.*qcut"):
        PromptClassifier(**QUICK).fit(TEXTS * 4, np.linspace(0, 5, 32))


def test_label_words_cannot_name_columns():
    with pytest.raises(JaxpromptError, match="cannot name columns"):
        PromptClassifier(TINY, words={"first": "{a}", "second": "{b}"}).predict(["a"])


def test_blank_labels_are_unlabelled_rows(tiny_defaults, run, tmp_path, monkeypatch):
    pools = []
    monkeypatch.setattr(
        "jaxprompt.strategies.auto.strategy.learn_from_unlabelled",
        lambda *args: pools.append(args[-1]) or learn_from_unlabelled(*args),
    )
    rows = [
        ["id", "Subject", "Body", "Topic"],
        *([7, "the box", *row] for row in zip(TEXTS, [*LABELS[:6], "", ""], strict=True)),
    ]
    path, model = write_csv(tmp_path / "desk.csv", rows), tmp_path / "model"
    assert (
        "2 more with a blank label"
        in run("fit", path, "--out", model, "--method", FAST["method"], "--columns", "text=Subject,Body")[2]
    )
    assert len(pools[0]) == 2
    _, report, said = run("evaluate", path, "--model", model, "--json")
    assert (json.loads(report)["n"], "text = 'Subject,Body'" in said) == (6, True)


@pytest.mark.parametrize("options", [FAST, QUICK])
def test_a_class_with_no_rows_is_learned_from_its_words(tiny_defaults, options):
    classifier = PromptClassifier(words=WORDS | {"third": "office"}, **options).fit(TEXTS, LABELS)
    assert classifier.predict(["office"]) == ["third"]


def test_the_printed_options_make_the_same_model(tiny_defaults, run, train_csv, tmp_path):
    first = PromptClassifier(words={"negative": r"red, or a = b\c", "positive": ["blue", "great"]}, **FAST).fit(
        train_csv
    )
    arguments = shlex.split(first.explanation_["arguments"])
    assert run("fit", train_csv, "--out", tmp_path / "model", "--precision", "float32", *arguments)[0] == 0
    assert_allclose(
        PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), first.predict_proba(TEXTS), atol=1e-5
    )


def test_rows_that_are_cut_are_counted(capsys):
    texts, said = [*TEXTS[:3], "red " * 50], "1 of 4 rows were cut to fit the 32 tokens"
    classifier = PromptClassifier(**QUICK | {"steps": 1, "verbose": True, "max_length": 32})
    for call in (classifier.fit, classifier.evaluate, lambda texts, labels: classifier.predict(texts)):
        call(texts, LABELS[:4])
        assert said in capsys.readouterr().err


@pytest.mark.real
def test_text_that_a_model_cannot_read_is_refused_or_read_by_another():
    things, labels = ["电影", "晚饭", "手机", "酒店"], ["good", "bad"] * 4
    texts = [f"这个{thing}{verdict}" for thing in things for verdict in ("非常好，我很喜欢", "太糟糕了，我很失望")]
    with pytest.raises(JaxpromptError, match="does not know the characters"):
        PromptClassifier("google/flan-t5-small", verbose=False).fit(texts, labels)
    classifier = PromptClassifier(method="auto:fast=true", verbose=False).fit(texts, labels)
    assert classifier.predict(["服务很棒，值得推荐", "质量很差，浪费钱"]).tolist() == ["good", "bad"]


@pytest.fixture
def first_token_encoder(tmp_path):
    """The tiny model with a prompt, first-token pooling and a dense layer, and what that should make of `TEXTS`."""
    folder = shutil.copytree(TINY, tmp_path / "encoder")
    apply, params = models.load(TINY)
    first = np.asarray(apply(params, prompts.encode(TINY, "{text}", [f"the {text}" for text in TEXTS]), hidden=True))[
        :, 0
    ]
    weight = np.random.default_rng(0).normal(size=(5, first.shape[1])).astype(np.float32) / 4
    files = {
        "modules.json": [{"type": f"models.{name[2:]}", "path": name} for name in ("1_Pooling", "2_Dense")],
        "config_sentence_transformers.json": {"prompts": {"query": "the "}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file({"linear.weight": weight, "linear.bias": np.ones(5, np.float32)}, folder / "2_Dense/model.safetensors")
    expected = np.tanh(first @ weight.T + 1)
    return folder, expected / np.linalg.norm(expected, axis=1, keepdims=True)


def test_a_sentence_encoder_is_run_as_its_files_say(first_token_encoder, tmp_path):
    from jaxprompt.predictors.stacked.features import read_features

    folder, expected = first_token_encoder
    assert_allclose(embed_sentences(str(folder), None, TEXTS), expected, atol=1e-5)
    PromptClassifier(**FAST | {"method": f"auto:encoders={folder},prompt=false"}).fit(TEXTS, LABELS).save(
        tmp_path / "model"
    )
    readers = PromptClassifier.load(tmp_path / "model").predictor_.readers
    assert_allclose(read_features(readers, [{"text": text} for text in TEXTS])[0][:, :5], expected, atol=1e-5)
    edit_json(folder / "1_Pooling/config.json", pooling_mode_lasttoken=True)
    with pytest.raises(JaxpromptError, match="the pooling 'lasttoken'"):
        PromptClassifier.load(tmp_path / "model")


def test_a_misspelt_hook_is_refused():
    class Misspelt(Component):
        name, slots = "misspelt", frozenset()

        def weight(self, network, params, batch, hidden, labels, losses):
            return losses

    for use in (register, lambda kind: kind()):
        with pytest.raises(JaxpromptError, match=r"Misspelt\.weight is not a hook.*'weigh'"):
            use(Misspelt)


@pytest.mark.parametrize("changed", ["layers.0.attention.value.weight", "mlm.dense.weight"])
def test_derived_weights_train_on_a_frozen_backbone(changed):
    @dataclass(frozen=True)
    class Delta(Component):
        name, slots, freezes_backbone = "delta", frozenset(), True

        def initial_params(self, model, random):
            return {"delta": np.zeros(model.backbone.params[changed].shape)}

        def derive(self, params):
            return params | {changed: params[changed] + params["delta"]}

    classifier = PromptClassifier(**QUICK, words=WORDS, method=Delta()).fit(TEXTS, LABELS)
    assert np.mean(classifier.history_.losses[-3:]) < 0.9 * classifier.history_.losses[0]


def test_a_sweep_runs_a_method_again_when_its_code_changes(train_csv):
    def trial(factor):
        source = f"""
def scale(losses):
    return {factor} * losses

@register
class Scaled(Component):
    name, slots = "scaled", frozenset()

    def weigh(self, network, params, batch, hidden, labels, losses):
        return scale(losses)
"""
        exec(source, {"register": register, "Component": Component, "__name__": "mine"})
        config = {"model": TINY, "method": "scaled", "shots": 2, "split_seeds": [1]}
        return sweep.run(config | {"tasks": {"t": {"train": train_csv, "test": train_csv}}}, dry_run=True).trial[0]

    assert trial(2) == trial(2) != trial(3)


def test_a_sweep_scores_as_evaluate_does(tmp_path):
    labels = ["other", "negative", "positive", "new", "newer", "other", "other", "positive"]
    test = write_csv(tmp_path / "test.csv", [["text", "label"], *zip(TEXTS, labels, strict=True)])
    options = {"model": TINY, "template": TEMPLATE, "words": WORDS | {"other": "red"}, "precision": "float32"}
    config = options | {"shots": 0, "split_seeds": [1], "metric": "micro_f1", "tasks": {"t": {"test": test}}}
    scores = sweep.run(config, tmp_path / "runs", verbose=False).test_metrics[0]
    report = PromptClassifier(**options).evaluate(test)
    assert report["accuracy"] > 0
    assert (scores["micro_f1"], scores["macro_f1"]) == pytest.approx((report["accuracy"], report["macro_f1"]))


def test_a_users_jax_program_is_left_alone(saved, tmp_path):
    script = f"""
import jax
from jaxprompt import PromptClassifier
from jaxprompt.engine import compilation

traces = []
mine = jax.jit(lambda x: traces.append(1) or x)
mine(1), (before := dict(jax.config.values))
compilation._is_crowded = lambda: True
PromptClassifier.load({str(saved)!r}).set_params(steps=1).fit(["a", "b"], ["negative", "positive"]).predict(["a"])
mine(1)
assert jax.config.values == before and traces == [1]
"""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", script], env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert list((tmp_path / "jaxprompt").glob("jit_training_steps*"))


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, []),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, None),
    ],
)
def test_a_hosts_only_process_hides_none_of_its_devices(variables, visible, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **options: calls.append(options))
    Hosts(distributed=True).connect(None)
    assert calls[0]["local_device_ids"] == visible
    assert "with 8 of the 8 devices" in capsys.readouterr().err


def test_joined_hosts_keep_no_compilation_cache(monkeypatch):
    from jaxprompt.engine import compilation

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert "jax_compilation_cache_dir" not in compilation._wanted_settings()


@pytest.mark.real
@pytest.mark.parametrize("method", ["retrieval", "calibrate", "kpt"])
def test_imbalanced_texts_are_not_evened(method):
    things = ["The kettle", "Our hotel", "This album", "The concert", "My laptop", "The meal", "This game", "The tour"]
    praise = ["was a delight", "is superb", "works beautifully", "is the best I know", "made my day", "is wonderful"]
    texts = [f"{thing} {verdict}." for thing in things for verdict in praise] + [
        "It broke at once.",
        "A dreadful waste.",
    ]
    classifier = PromptClassifier("distilbert/distilroberta-base", TEMPLATE, WORDS, method=method, verbose=False)
    assert classifier.fit(unlabeled=texts).score(texts, ["positive"] * 48 + ["negative"] * 2) >= 0.94
