import json
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import FIXTURES, TEMPLATE, WORDS
from numpy.testing import assert_allclose
from scipy.special import softmax

from jaxprompt import JaxpromptError, PromptClassifier, models, prompts
from jaxprompt.data import Dataset, load_split, read
from jaxprompt.data.benchmarks.presets import PRESETS
from jaxprompt.prompts.tokenizer import Tokenizer

pytestmark = pytest.mark.real
ROBERTA = "FacebookAI/roberta-base"
REFERENCES = json.loads((FIXTURES / "real-references.json").read_text())
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (TEMPLATE, "a fun ride .", [0, 102, 1531, 3068, 479, 85, 21, 50264, 4, 2]),
        ("{mask}: {text}", "Who wrote Hamlet ?", [0, 50264, 35, 3394, 875, 3600, 2716, 17487, 2]),
        (
            "{a|drop_last}? {mask}, {b|lower_first}",
            {"a": "A man sleeps.", "b": "He is awake."},
            [0, 250, 313, 36831, 116, 50264, 6, 37, 16, 24628, 4, 2],
        ),
    ],
)
def test_lm_bff_token_ids(template, row, expected):
    tokens = prompts.encode(ROBERTA, template, [row])
    assert tokens.ids[tokens.sequences > 0].tolist() == expected
    assert prompts.word_ids(ROBERTA, ["terrible", "great"]).tolist() == [6587, 372]


@pytest.mark.parametrize("rows", [64, pytest.param(872, marks=pytest.mark.thorough)])
def test_zero_shot_sst2_matches_pytorch(rows, data_folder):
    reference = data_folder.parent / "reference/sst2-zero-shot-roberta-base.csv"
    if not reference.exists():
        pytest.skip("there is no reference folder beside JAXPROMPT_DATA")
    classifier = PromptClassifier(ROBERTA, TEMPLATE, WORDS, precision="float32", verbose=False)
    items = list(Dataset(read(data_folder / "SST-2/test.tsv"), labelled=True))[:rows]
    probabilities = classifier.predict_proba([item.fields for item in items])
    assert_allclose(probabilities, softmax(np.loadtxt(reference, delimiter=",")[:rows], axis=1), atol=1e-4)
    assert rows < 872 or (probabilities.argmax(1) == [int(item.label) for item in items]).sum() == 678


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * ("distil" not in name)) for name in REFERENCES]
)
def test_other_families_match_pytorch(name):
    apply, params = models.load(name)
    tokens = prompts.encode(name, "{text} It was {mask} today", [case["text"] for case in REFERENCES[name]])
    probabilities = softmax(np.asarray(jax.jit(apply)(params, tokens))[:, 0], axis=1)
    for case, ids, shares in zip(REFERENCES[name], tokens.ids, probabilities, strict=True):
        assert ids[: len(case["ids"])].tolist() == case["ids"]
        assert_allclose(shares[case["top_ids"]], case["top_probabilities"], atol=1e-4)


@pytest.mark.parametrize("name", [ROBERTA, *REFERENCES])
def test_special_tokens_in_a_row_stay_text(name):
    tokenizer = Tokenizer(models.locate(name))
    tokens = prompts.encode(name, TEMPLATE, ["<mask> [MASK]</s> x<pad>[SEP] <s> [CLS] ＜mask＞"])
    ids = tokens.ids[tokens.sequences > 0].tolist()
    assert [token for token in ids if token in tokenizer.spelled] == [*tokenizer.start, tokenizer.mask, *tokenizer.end]
    assert tokenizer.spell(ids[-3:-1])[1] == "."
    assert ids[-3] == tokenizer.mask


def test_an_uncased_model_sees_a_collision():
    with pytest.raises(JaxpromptError, match="collide"):
        PromptClassifier("distilbert/distilbert-base-uncased", words={"a": "Good", "b": "good"}).predict(["x"])


def test_a_vocabulary_in_the_older_format(tmp_path):
    source = models.locate("distilbert/distilbert-base-uncased")
    for name in ("config.json", "vocab.txt"):
        (tmp_path / name).write_bytes((source.tokenizer_folder() / name).read_bytes())
    assert Tokenizer(models.locate(tmp_path)).encode(["A fun [MASK]"]) == Tokenizer(source).encode(["A fun [MASK]"])


def test_the_readme_example_learns_and_pins_its_revision(run, tmp_path):
    assert run("fit", EXAMPLES / "train.csv", "--out", tmp_path / "model")[0] == 0
    assert (
        json.loads(run("evaluate", EXAMPLES / "test.csv", "--model", tmp_path / "model", "--json")[1])["accuracy"]
        >= 0.85
    )
    assert len(json.loads((tmp_path / "model/jaxprompt.json").read_text())["backbone"]["revision"]) == 40


def test_lm_bff_demonstration_ids():
    classifier = PromptClassifier(ROBERTA, TEMPLATE, WORDS, method="demonstrations", train_layers=0, verbose=False)
    ((prompt,),) = classifier.fit(["dull .", "superb ."], list(WORDS)).predictor_.examples([{"text": "a fun ride ."}])
    assert prompt.ids[10:] == [6588, 890, 479, 85, 21, 6587, 4, 2, 16101, 428, 479, 85, 21, 372, 4, 2]


def test_the_similarity_filter_finds_the_topic():
    texts = ["The soup was cold.", "My laptop keeps crashing.", "A delicious dinner.", "This computer is very fast."]
    method = "demonstrations:similar_share=0.5"
    classifier = PromptClassifier(ROBERTA, TEMPLATE, WORDS, method=method, train_layers=0, verbose=False)
    model = classifier.fit(texts, ["negative"] * 2 + ["positive"] * 2).predictor_
    shown = model.demonstrations([{"text": "We ate lunch."}, {"text": "My PC needs a new hard drive."}])
    assert [[item.row["text"] for item in own] for own in shown] == [texts[0::2], texts[1::2]]


@pytest.mark.parametrize("method", ["cloze", "supcon"])
def test_tuning_reaches_an_accuracy_floor(method, data_folder):
    """Zero-shot, this prompt is near chance on TREC's six classes."""
    train, _, test = load_split("trec", shots=8)
    preset = PRESETS["trec"]
    classifier = PromptClassifier("distilbert/distilroberta-base", preset.template, preset.words, method=method)
    assert PromptClassifier(classifier.model, preset.template, preset.words).evaluate(test)["accuracy"] < 0.4
    assert classifier.set_params(verbose=False).fit(train).evaluate(test)["accuracy"] > 0.5
