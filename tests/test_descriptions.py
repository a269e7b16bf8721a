import json

import numpy as np
import pandas as pd
import pytest
from conftest import LABELS, TEXTS, write_csv
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier, PromptGenerator
from jaxprompt.data.schema.descriptions import read_descriptions
from jaxprompt.strategies.auto import priors, probes, readers

pytestmark = pytest.mark.usefixtures("tiny_defaults")
FAST = {"precision": "float32", "verbose": False, "method": "auto:fast=true"}
DESCRIBED = {"negative": "red red red", "positive": "blue blue blue"}
CLASSES = {"billing": "Charges, refunds and invoices", "delivery": "Where a parcel is", "other": ""}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(CLASSES)),
        ("a.json", json.dumps({"classes": CLASSES}, indent=2)),
        ("a.json", json.dumps([{"name": label, "description": text} for label, text in CLASSES.items()])),
        ("a.csv", 'label,description\nbilling,"Charges, refunds and invoices"\ndelivery,Where a parcel is\nother,\n'),
        ("a.csv", 'billing,"Charges, refunds and invoices"\ndelivery,Where a parcel is\nother,\n'),
        (
            "a.csv",
            "Ours\nDescription;Class\nCharges, refunds and invoices;billing\n;\nWhere a parcel is;delivery\n;other",
        ),
        (
            "a.tsv",
            "id\tlabel\tdescription\n"
            "1\tother\t\n2\tdelivery \tWhere a parcel is\n3\tbilling\tCharges, refunds and invoices",
        ),
    ],
)
def test_descriptions_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_descriptions(tmp_path / name) == CLASSES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "billing\ndelivery\n\nother\n"),
        ("a.csv", "label\nbilling\ndelivery\nother\n"),
        ("a.json", json.dumps(list(CLASSES))),
        ("a.json", json.dumps({"classes": list(CLASSES)})),
        ("a.txt", "Our support classes\nIntents\nbilling\ndelivery\nother\n"),
        ("a.csv", ",label\n0,billing\n1,delivery\n2,other\n"),
        ("a.txt", "```\nbilling\ndelivery\nother\n```\n"),
        ("a.csv", "id,name\n0,billing\n1,delivery\n2,other\n"),
        ("a.csv", "label,count\nbilling,5\ndelivery,7\nother,1\n"),
    ],
)
def test_bare_names_are_read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_descriptions(tmp_path / name) == read_descriptions(list(CLASSES)) == dict.fromkeys(CLASSES, "")


def test_a_class_may_be_called_what_a_column_might_be(tmp_path):
    for classes in ({"review": "An opinion", "question": "A request"}, {"quality": "Faults", "price": "Cost"}):
        (tmp_path / "a.json").write_text(json.dumps(classes))
        assert read_descriptions(tmp_path / "a.json") == classes
    (tmp_path / "a.txt").write_text("question\ncomplaint\npraise\n")
    assert list(read_descriptions(tmp_path / "a.txt")) == ["complaint", "praise", "question"]
    write_csv(
        tmp_path / "a.csv", [["quality", "It is badly made"], ["price", "It costs a lot"], ["size", "It is small"]]
    )
    assert list(read_descriptions(tmp_path / "a.csv")) == ["price", "quality", "size"]
    for first in ("question", "definition", "topic"):
        classes = {first: "The user asks something", "complaint": "The user is unhappy"}
        assert read_descriptions(write_csv(tmp_path / "a.csv", classes.items())) == classes


def test_pandas_objects_may_have_the_labels_as_their_index():
    described = pd.Series(CLASSES, name="description")
    for source in (described, described.to_frame(), described.rename_axis("label").reset_index()):
        assert read_descriptions(source) == CLASSES


def test_classes_are_spelled_as_they_are_described():
    classifier = PromptClassifier(descriptions={"1": "red", "2": "blue", "3": "green"}, **FAST).fit(TEXTS[:2], [1, 2])
    assert classifier.classes_.tolist() == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,description\nbilling,Money\n", "at least two classes"),
        ("label,description\nbilling,Money\nBilling,Invoices\n", "row 3: the class 'Billing' is listed twice"),
        ("label,description\nbilling,Money\n,Invoices\n", "row 3: each class needs one name"),
        ("name\naddress\nphone\n", "a class or a header"),
        ("Klasse,Text dazu\nbilling,All about money and invoices\nparcel,Where a parcel is now\n", "header"),
    ],
)
def test_bad_descriptions_name_their_fault(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(JaxpromptError, match=message):
        read_descriptions(tmp_path / "a.csv")


def test_descriptions_predict_with_and_without_fit_and_are_saved(tmp_path):
    numbered = {0: "red red red", 1: "blue blue blue"}
    classifier = PromptClassifier(descriptions=numbered, **FAST)
    assert classifier.predict(list(numbered.values())).tolist() == [0, 1]
    before = classifier.predict_proba(TEXTS)
    classifier.fit().save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert_allclose(loaded.predict_proba(TEXTS), before, atol=1e-5)
    assert loaded.descriptions == numbered


def test_the_default_models_ask_one_question_that_lists_the_classes():
    explanation = PromptClassifier(descriptions=DESCRIBED, verbose=False).fit().explanation_
    assert [tried["template"] for tried in explanation["tried"]] == ["{text} Options: negative, positive {mask}"]
    assert sum(probe["share"] for probe in explanation["evidence"] if "zero-shot" in probe["evidence"]) > 0.99
    assert explanation["accuracy"] is None
    assert explanation["options"]["descriptions"] == DESCRIBED


def test_weight_moves_from_the_descriptions_to_the_rows():
    both = [
        probes.Probe("zero-shot similarity", probes.as_described, slice(0)),
        probes.Probe("", probes.ridge, slice(0)),
    ]
    targets = probes.Targets(np.eye(2), True)
    zero_shot, fitted = np.exp([priors.prior_over_weights(both, targets, rows).mean for rows in (0, 8, 64, 9999)]).T
    assert (np.diff(zero_shot) < 0).all()
    assert (np.diff(fitted) > 0).all()
    assert_allclose(fitted[[0, -1]], [0, priors.TOTAL], atol=0.02)


@pytest.mark.parametrize(
    "rows", [slice(0, 1), slice(0, 8, 2), slice(None)], ids=["one row", "one class", "two classes"]
)
def test_a_class_with_no_rows_is_still_predicted(rows):
    described = DESCRIBED | {"work": "the office is closed"}
    classifier = PromptClassifier(descriptions=described, **FAST).fit(TEXTS[rows], LABELS[rows])
    assert classifier.predict(list(described.values())).tolist() == list(described)


def test_unlabelled_texts_teach_a_described_classifier():
    plain, taught = (PromptClassifier(descriptions=DESCRIBED, **FAST).fit(unlabeled=pool) for pool in (None, TEXTS))
    assert np.abs(plain.predict_proba(TEXTS) - taught.predict_proba(TEXTS)).max() > 1e-3
    assert taught.predict(["red red", "blue blue"]).tolist() == ["negative", "positive"]


def test_copies_of_one_unlabelled_text_teach_nothing():
    plain, taught = (PromptClassifier(descriptions=DESCRIBED, **FAST).fit(unlabeled=pool) for pool in (None, ["a"] * 5))
    assert_allclose(taught.predict_proba(TEXTS), plain.predict_proba(TEXTS), atol=1e-5)


def test_the_texts_or_else_the_descriptions_choose_the_language(monkeypatch, family):
    monkeypatch.setattr(readers, "MULTILINGUAL_ENCODER", multilingual := family("mpnet"))
    german = ["Die Lieferung ist leider immer noch nicht angekommen", "Ich möchte mein Geld für die Bestellung zurück"]

    def model(classifier, texts):
        return classifier._predictor_for(classifier._open_new(texts, None)).readers[0].source.name

    classifier = PromptClassifier(descriptions=DESCRIBED, **FAST)
    assert model(classifier, TEXTS) != multilingual
    assert model(classifier, german) == multilingual == classifier._to_save().readers[0].source.name
    assert model(PromptClassifier(descriptions=dict(enumerate(german)), **FAST).fit(), TEXTS) == multilingual


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, (TEXTS[:2], ["negativ", "positive"]), "row 1: the label 'negativ' is not in the descriptions.*negative"),
        ({"method": "cloze"}, (TEXTS, LABELS), "Only the method 'auto' takes descriptions"),
        ({"steps": 3}, (TEXTS, LABELS), "tunes no weights"),
        ({"descriptions": ["0", "1"]}, (), "Describe each class"),
        ({"words": {"a": "x", "b": "y"}}, (), "same classes"),
        ({"method": "auto:multi_label=true"}, (), "needs some labelled rows"),
        ({}, (pd.DataFrame({"text": TEXTS, "text_pair": TEXTS, "label": LABELS}),), "rows with one text"),
    ],
)
def test_descriptions_that_cannot_be_used_are_refused(options, data, message):
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(**FAST | {"descriptions": DESCRIBED} | options).fit(*data)


def test_only_classifiers_take_descriptions():
    with pytest.raises(JaxpromptError, match="only for classifiers"):
        PromptGenerator(descriptions=DESCRIBED).generate(["a"])


def test_several_labels_and_descriptions():
    labels = [[label] if at % 3 else ["negative", "positive"] for at, label in enumerate(LABELS)]
    classifier = PromptClassifier(descriptions=DESCRIBED | {"work": "the office"}, **FAST).fit(TEXTS, labels)
    assert classifier.predict_proba(["the office", *TEXTS[:4]])[:, 2].argmax() == 0


def test_a_sweep_compares_descriptions_with_and_without_rows(tmp_path, run):
    write_csv(tmp_path / "rows.csv", [["text", "label"], *zip(TEXTS, LABELS, strict=True)])
    (tmp_path / "classes.json").write_text(json.dumps(DESCRIBED))
    (tmp_path / "sweep.toml").write_text(
        'method = "auto:fast=true"\nsplit_seeds = [1]\n[compare]\nshots = [0, 2]\ntask = ["colours"]\n'
        '[tasks.colours]\ntrain = "rows.csv"\ntest = "rows.csv"\ndescriptions = "classes.json"\n'
    )
    status, _, errors = run("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "runs")
    assert status == 0, errors
    trials = [json.loads(path.read_text()) for path in (tmp_path / "runs/trials").iterdir()]
    assert [trial["status"] for trial in trials] == ["done", "done"]
