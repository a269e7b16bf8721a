import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import FIXTURES, LABELS, QUICK, TEXTS, TINY, WORDS, edit_json
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import jaxprompt
from jaxprompt import JaxpromptError, PromptClassifier, PromptGenerator
from jaxprompt.models import locate
from jaxprompt.persistence import folder as saving
from jaxprompt.prompts.tokenizer import Tokenizer


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "model"))


@pytest.mark.parametrize("name", ["words", "vectors", "ensemble"])
def test_format_1_still_opens(name):
    expected = json.loads((FIXTURES / "format-1/expected.json").read_text())
    classifier = PromptClassifier.load(FIXTURES / "format-1" / name, backbone=TINY).set_params(precision="float32")
    assert classifier.classes_.tolist() == expected[name]["classes"]
    assert_allclose(classifier.predict_proba(expected["texts"]), expected[name]["probabilities"], atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "label-sets"])
def test_a_blend_in_format_1_still_opens(name, family):
    expected, moved = json.loads((FIXTURES / "format-1/expected.json").read_text()), [TINY, family("t5")]
    classifier = PromptClassifier.load(FIXTURES / "format-1" / name, backbone=moved[: 2 if name == "auto" else 1])
    assert_allclose(
        classifier.set_params(precision="float32").predict_proba(expected["texts"]), expected[name], atol=1e-4
    )


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_an_older_blend_still_truncates_and_can_be_saved_again(folder, family, tmp_path):
    PromptClassifier.load(FIXTURES / folder / "auto", backbone=[TINY, family("t5")]).save(tmp_path / "again")
    classifier = PromptClassifier.load(tmp_path / "again").set_params(precision="float32")
    found = classifier.predict_proba(["red red", "the box " * 400 + "blue blue"])
    assert_allclose(found, [[0.833582, 0.166418], [3e-06, 0.999997]], atol=1e-4)  # from version 0.6.0


def test_a_generator_in_format_1_still_opens(family):
    expected = json.loads((FIXTURES / "format-1/expected.json").read_text())
    generator = PromptGenerator.load(FIXTURES / "format-1/generator", backbone=family("t5")).set_params(
        precision="float32"
    )
    assert generator.beams == 2
    assert_allclose(
        generator.score(expected["texts"], ["good"] * len(expected["texts"])), expected["generator"], atol=1e-5
    )


@pytest.mark.parametrize("name", ["relation", "typing", "kpt", "pada", "ner", "probe"])
def test_the_other_kinds_in_format_1_still_open(name, family):
    rows, expected = json.loads((FIXTURES / "format-1/expected.json").read_text())["kinds"][name].values()
    estimator = getattr(jaxprompt, jaxprompt.KINDS.get(name, "PromptClassifier"))
    model = estimator.load(FIXTURES / "format-1" / name, backbone=family("bart") if name in ("pada", "ner") else TINY)
    if name == "probe":
        assert model.predict(rows) == expected
    elif name == "ner":
        assert model.predict(rows) == [[pytest.approx(entity, abs=1e-4) for entity in own] for own in expected]
    else:
        assert_allclose(model.predict_proba(rows), expected, atol=1e-4)


def test_a_folder_holds_only_what_was_trained(tmp_path):
    PromptClassifier(words=WORDS, train_layers=1, **QUICK).fit(TEXTS, LABELS).save(tmp_path / "model")
    manifest, labelled, weights = sorted((tmp_path / "model").iterdir())
    assert load_file(labelled).keys() == {"counts", "checksums"}
    assert {name[:8] for name in load_file(weights)} == {"layers.2", "mlm.dens", "mlm.norm"}
    assert "office" not in manifest.read_text()
    assert json.loads(manifest.read_text())["contains_training_texts"] is False


def test_a_zero_shot_classifier_saves(tmp_path):
    classifier = PromptClassifier(TINY, words={1: "great", 0: "terrible"})
    classifier.save(tmp_path / "model")
    assert_array_equal(PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), classifier.predict_proba(TEXTS))


def test_overwriting(folder):
    other = PromptClassifier(TINY, words={"a": "good", "b": "bad"})
    with pytest.raises(JaxpromptError, match="--overwrite"):
        other.save(folder)
    other.save(folder, overwrite=True)
    assert PromptClassifier.load(folder).classes_.tolist() == ["a", "b"]
    assert len(list(folder.iterdir())) == 2
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(JaxpromptError, match=r"holds other files \('notes.txt'\)"):
        other.save(folder, overwrite=True)
    with pytest.raises(JaxpromptError, match="is a file"):
        other.save(folder / "notes.txt", overwrite=True)


def test_every_moment_of_a_save_leaves_a_whole_model(folder, monkeypatch, tmp_path):
    """Copies the folder before each change to it, which is what a kill at that moment would leave."""
    moments = []

    def snapshot_then(action):
        def wrapped(*args, **kwargs):
            moments.append(Path(shutil.copytree(folder, tmp_path / f"moment{len(moments)}")))
            return action(*args, **kwargs)

        return wrapped

    other = PromptClassifier(TINY, words={"a": "good", "b": "bad"})
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "write_bytes"):
            patch.setattr(Path, name, snapshot_then(getattr(Path, name)))
        other.save(folder, overwrite=True)
    assert {PromptClassifier.load(moment).classes_[0] for moment in moments} == {"negative", "a"}
    for moment in moments:
        other.save(moment, overwrite=True)
        assert len(list(moment.iterdir())) == 2


def flip_a_bit(folder):
    (path,) = folder.glob("weights-*")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "does not match its checksum"),
        (lambda folder: next(folder.glob("weights-*")).unlink(), "safetensors is missing"),
        (lambda folder: (folder / saving.MANIFEST).write_text("{"), "cannot be read"),
        (lambda folder: (folder / saving.MANIFEST).unlink(), "not a saved model"),
        (lambda folder: edit_json(folder / saving.MANIFEST, format=99), "format 99.*Upgrade"),
        (lambda folder: edit_json(folder / saving.MANIFEST, classes=["one"]), "missing or wrong entry"),
        (lambda folder: edit_json(folder / saving.MANIFEST, method=[{"name": "new"}]), "'new'.*Upgrade"),
    ],
)
def test_damaged_or_newer_folders(folder, damage, message):
    damage(folder)
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier.load(folder)


def test_a_moved_or_changed_backbone_is_noticed(backbone_copy, tmp_path):
    PromptClassifier(backbone_copy, words=WORDS).save(tmp_path / "model")
    moved = backbone_copy.rename(tmp_path / "moved")
    with pytest.raises(JaxpromptError, match=r"no longer there.*--backbone"):
        PromptClassifier.load(tmp_path / "model")
    assert PromptClassifier.load(tmp_path / "model", backbone=moved).model == str(moved)
    edit_json(moved / "config.json", num_attention_heads=4)
    with pytest.raises(JaxpromptError, match="are not those"):
        PromptClassifier.load(tmp_path / "model", backbone=moved)
    edit_json(moved / "config.json", num_attention_heads=2)
    weights = load_file(moved / "model.safetensors")
    save_file(weights | {"lm_head.bias": weights["lm_head.bias"] + 1}, moved / "model.safetensors")
    with pytest.raises(JaxpromptError, match="are not those"):
        PromptClassifier.load(tmp_path / "model", backbone=moved)


def test_an_export_is_a_backbone_with_the_tuned_weights(fitted, tmp_path):
    fitted.export(tmp_path / "exported")
    again = PromptClassifier(tmp_path / "exported", fitted.template, WORDS, precision="float32")
    assert_array_equal(again.predict_proba(TEXTS), fitted.predict_proba(TEXTS))
    with pytest.raises(JaxpromptError, match="not empty"):
        fitted.export(tmp_path / "exported")


def test_exports_agree_in_pytorch(tmp_path, tiny_defaults):
    python = os.environ.get("JAXPROMPT_TORCH_PYTHON")
    if not python:
        pytest.skip("JAXPROMPT_TORCH_PYTHON does not name a Python that has PyTorch and transformers")
    rows = [{"text": f"{text}!", "text_pair": "Is <mask> Here? " * at} for at, text in enumerate(TEXTS)]
    set_ups = [
        {"words": {"negative": "awfully bad", "positive": ["great", "fine"]}, "train_layers": "all"},
        {"template": '"{text|upper_first|drop_last}"{sep}{mask} {text_pair|lower|tokens:9} {mask}'},
        {"method": "finetune"},
    ]
    set_ups = [QUICK | options | {"steps": 3} for options in set_ups] + [
        {"template": "{text} {text_pair} {mask}"},
        {"template": "{text} {mask}, {text_pair}", "method": "auto:encoders=none"},
        {"model": TINY, "method": f"auto:encoders={TINY}"},
    ]
    expected = []
    for at, options in enumerate(set_ups):
        classifier = PromptClassifier(max_length=40, **options | {"precision": "float32"}).fit(rows, LABELS)
        classifier.export(tmp_path / str(at))
        expected.append(classifier.predict_proba(rows))
    code = (
        "import json, runpy, sys\n"
        "models = [runpy.run_path(f'{at}/classify.py')['classify'] for at in range(6)]\n"
        "print(json.dumps([[list(model(row).values()) for row in json.loads(sys.argv[1])] for model in models]))"
    )
    done = subprocess.run([python, "-c", code, json.dumps(rows)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_allclose(json.loads(done.stdout), np.array(expected), atol=1e-4)


def test_concurrent_saves_leave_one_whole_model(tmp_path):
    def save(content):
        saving.write_folder(tmp_path, {}, {"weights": content}, overwrite=True)

    def load():
        return saving.read_settled(tmp_path, lambda: saving.read_folder(tmp_path)[1]["weights"].read_bytes())

    with ThreadPoolExecutor(3) as pool:
        for _ in range(40):
            save(b"old")
            for future in [pool.submit(save, b"old"), pool.submit(save, b"new"), pool.submit(load)]:
                future.result()
            assert load() in (b"old", b"new")


def test_a_format_1_word_still_fills_each_of_adjacent_masks(tmp_path):
    options = {"model": TINY, "template": "{text} {mask}{mask}", "precision": "float32", "verbose": False}
    word = next(
        word
        for word in ("boxes", "reds", "blues", "offices")
        if len(Tokenizer(locate(TINY)).encode([f" {word}"])[0]) == 2
    )
    spread = PromptClassifier(words={"a": word, "b": "great"}, **options)
    repeated = PromptClassifier(words={"a": f"{word} {word}", "b": "great"}, **options)
    spread.save(tmp_path / "model")
    assert (spread._to_save().passes, repeated._to_save().passes) == (((1, 1),), ((1, 1), (2, 2)))
    edit_json(tmp_path / "model/jaxprompt.json", format=1)
    assert_allclose(PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), repeated.predict_proba(TEXTS))
