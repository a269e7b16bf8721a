import json
import os
import subprocess

import numpy as np
import pytest
from conftest import LABELS, TEXTS, TINY
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxprompt import PromptClassifier
from jaxprompt.models import locate
from jaxprompt.predictors.stacked.text_parts import ngram_features, split_row
from jaxprompt.prompts.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("tiny_defaults")
FAST = {"method": "auto:fast=true", "precision": "float32", "verbose": False}
TOKENIZER = Tokenizer(locate(TINY))
FILLER = "on the way to the office " * 120
DOCUMENTS = [FILLER + ". the box " + text for text in TEXTS]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["the", " ", " box", "\n", "é", "好", "😀", "officeway"]), max_size=400),
    st.integers(20, 80),
)
def test_windows_hold_the_whole_text_and_each_fits(pieces, room):
    text = "".join(pieces)
    _, parts = split_row({"text": text}, TOKENIZER.backend, room, 200, edges=True)
    assert "".join(parts.windows) == text and not parts.is_cut
    assert max(map(len, TOKENIZER.encode(parts.windows))) <= room
    assert text.startswith(parts.opening) and text.endswith(parts.ending)


@pytest.mark.parametrize("repeats", [300, 300_000])
def test_a_text_past_the_limit_is_cut_but_keeps_its_ending(repeats):
    text = "the box " * repeats + "red"
    field, parts = split_row({"subject": "blue", "body": text}, TOKENIZER.backend, 60, 3, edges=True)
    assert (field, len(parts.windows), parts.is_cut) == ("body", 3, True)
    assert parts.ending.endswith("box red") and len(parts.ending) < 200


def test_ngrams_measure_shared_spelling():
    first, shouted, similar, other, empty = (
        ngram_features({"text": text}, 4096)
        for text in ("Rechnung fehlt", " RECHNUNG\nfehlt", "Rechnungen fehlen", "Paket kaputt", "")
    )
    assert_allclose(first, shouted)
    assert first @ similar > 0.6 > 0.2 > abs(first @ other)
    assert np.isfinite(empty).all()


def test_the_end_of_a_document_is_read_unless_max_length_is_given(tmp_path, capsys):
    classifier = PromptClassifier(**FAST | {"verbose": True}).fit(DOCUMENTS, LABELS)
    assert "were cut" not in capsys.readouterr().err
    new = [f"{FILLER}. the box {text}" for text in ("red red it", "blue blue it")]
    assert classifier.predict(new).tolist() == ["negative", "positive"]
    assert classifier.inspect(new)[0]["windows"] > 1
    classifier.save(tmp_path / "model")
    assert_allclose(
        PromptClassifier.load(tmp_path / "model").predict_proba(new), classifier.predict_proba(new), atol=1e-5
    )
    classifier.predict([FILLER * 100, "red"])
    assert "1 of 2 rows were cut" in capsys.readouterr().err

    cut = PromptClassifier(max_length=64, **FAST).fit(DOCUMENTS, LABELS)
    assert_allclose(*cut.predict_proba(new), atol=1e-4)


def test_a_model_of_short_texts_reads_all_of_a_long_one():
    classifier = PromptClassifier(**FAST).fit(TEXTS, LABELS)
    text, (reader,) = FILLER + "red " * 700, classifier.predictor_.readers
    windows = split_row({"text": text}, TOKENIZER.backend, reader.template_encoder.room(0), 32, False)[1].windows
    assert len(windows) > 1
    assert_allclose(classifier.encode([text])[0], classifier.encode(windows).mean(axis=0), atol=1e-5)


def test_the_ending_is_the_last_sentence_unless_that_is_very_short():
    for last in ("the red box is on the way", "the box is in the office. ok"):
        assert split_row({"text": f"{FILLER}. {last}"}, TOKENIZER.backend, 500, 9, True)[1].ending == last


def test_windows_and_ngrams_are_exported(tmp_path):
    if not (python := os.environ.get("JAXPROMPT_TORCH_PYTHON")):
        pytest.skip("JAXPROMPT_TORCH_PYTHON does not name a Python that has PyTorch and transformers")
    rows = [{"subject": text, "body": document} for text, document in zip(TEXTS[::-1], DOCUMENTS, strict=True)]
    options = FAST | {"method": "auto:ngrams=true", "template": "{subject} {body}"}
    (classifier := PromptClassifier(**options).fit(rows, LABELS)).export(tmp_path / "exported")
    assert classifier.predictor_.settings == (32, True, 4096)
    rows = [*rows[:2], {"subject": "red <mask>", "body": ""}, {"subject": FILLER, "body": "blue 好"}]
    code = "import json, sys; from classify import classify\n"
    code += "print(json.dumps([list(classify(row).values()) for row in json.load(sys.stdin)]))"
    done = subprocess.run(
        [python, "-c", code], cwd=tmp_path / "exported", input=json.dumps(rows), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_allclose(np.log(json.loads(done.stdout)), np.log(classifier.predict_proba(rows)), atol=2e-3)
