import json

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK, write_csv
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.data import read
from jaxprompt.data.schema.label_sets import LabelSets, SetRule, open_labelled
from jaxprompt.metrics import evaluation

pytestmark = pytest.mark.usefixtures("tiny_defaults")
FAST = {"method": "auto:fast=true", "precision": "float32", "verbose": False}
SETS = [["red"], ["blue"], ["blue", "red"], []] * 4
TEXTS = [f"{' '.join(own * 3)} and the box {at // 4}" for at, own in enumerate(SETS)]
MATRIX = np.array([[int("red" in own), int("blue" in own)] for own in SETS])


def opened(source, several=None, labels=None, **columns):
    return open_labelled(read(source), None, labels, columns, {}, several)


@pytest.mark.parametrize(
    "spell",
    [
        "|".join,
        "; ".join,
        ", ".join,
        str,
        json.dumps,
        lambda own: str(np.array(own)),
        lambda own: str(tuple(own)),
        lambda own: "".join(f"{label};" for label in own),
        lambda own: f"[{', '.join(own)}]",
    ],
)
def test_the_ways_a_table_spells_a_set(spell, tmp_path):
    data = opened(write_csv(tmp_path / "a.csv", [["text", "labels"], *zip(TEXTS, map(spell, SETS), strict=True)]))
    assert [list(item.label) for item in data] == SETS


def test_columns_of_flags(tmp_path):
    rows = [[text, "TRUE" if red else "no", blue or ""] for text, (red, blue) in zip(TEXTS, MATRIX, strict=True)]
    path = write_csv(tmp_path / "a.csv", [["text", "red", "blue"], *rows])
    assert [sorted(item.label) for item in opened(path, label="red,blue")] == SETS
    with pytest.raises(JaxpromptError, match="row 18: 'blue' must be 0 or 1"):
        opened(write_csv(path, [["text", "red", "blue"], *rows, ["a text", 1, 2]]), label="red,blue")
    with pytest.raises(JaxpromptError, match="--columns label=red,blue"):
        opened(write_csv(path, [["text", "red", "blue"], *np.c_[TEXTS, MATRIX]]))


@pytest.mark.parametrize("labels", [["sport|golf", "sport|tennis", "news|world"], ["Food, drink", "Cars", "Food"]])
def test_a_mark_within_a_name_is_no_separator_unless_that_is_said(labels):
    assert not isinstance(opened(TEXTS[:3], labels=labels), LabelSets)
    assert len(next(iter(opened(TEXTS[:3], True, labels))).label) == 2


@pytest.mark.parametrize("spell", [list, str, json.dumps])
def test_a_column_of_vectors_is_a_matrix(spell):
    data = opened([{"text": text, "labels": spell(row)} for text, row in zip(TEXTS, MATRIX.tolist(), strict=True)])
    assert [item.label for item in data][:4] == [(0,), (1,), (0, 1), ()]


def test_numbers_that_are_joined():
    assert [item.label for item in opened(TEXTS[:3], labels=iter([1, 2, "1;2"]))] == [(1,), (2,), ("1", "2")]
    with pytest.raises(JaxpromptError, match="'4,5' may be one number, or two labels"):
        opened(TEXTS[:3], labels=["4", "4,5", "5"])


def test_a_named_matrix_takes_only_flags():
    frame = pd.DataFrame({"b": ["yes", None], "a": [0, 1]})
    assert [item.label for item in opened(TEXTS[:2], labels=frame)] == [("b",), ("a",)]
    with pytest.raises(JaxpromptError, match="row 2: each column is a label"):
        opened(TEXTS[:2], labels=frame.assign(a=[0, 2]))


def test_a_column_vector_is_one_label_a_row():
    assert opened(TEXTS[:2], labels=[["a"], ["b"]]).classes() == ["a", "b"]
    assert not isinstance(opened(TEXTS[:2], labels=np.array([[0], [1]])), LabelSets)


def test_metrics_agree_with_scikit_learn():
    gold = [["a"], ["a", "b"], [], ["b", "new"], ["a"]]
    shares = np.array([[0.9, 0.1, 0], [0.8, 0.3, 0], [0.2, 0.1, 0], [0.1, 0.7, 0], [0.6, 0.95, 0]])
    items = list(opened(TEXTS[:5], labels=gold))
    report = evaluation.evaluate_sets(
        [(items[:2], shares[:2]), (items[2:], shares[2:])], "abc", ["new"], 2, SetRule(False)
    )
    truth, guess = MultiLabelBinarizer().fit_transform(gold), shares > 0.5
    assert report["accuracy"] == 0.4
    for kind in ("micro", "macro"):
        assert report[f"{kind}_f1"] == pytest.approx(f1_score(truth, guess, average=kind))
    assert report["unseen_labels"] == {"new": 1}
    assert [(own["row"], own["prediction"]) for own in report["mistakes"]] == [(4, ["b"]), (5, ["a", "b"])]


def test_a_row_gets_a_label_if_every_training_row_had_one():
    assert SetRule(True).chosen(np.array([[0.1, 0.3], [0.6, 0.7]])).tolist() == [[False, True], [True, True]]


def test_labels_come_back_as_they_were_given(tmp_path):
    listed = PromptClassifier(**FAST).fit(TEXTS, list(map(set, SETS)))
    assert listed.predict(TEXTS).tolist() == SETS
    assert listed.score(TEXTS, SETS) == 1
    assert listed.inspect(TEXTS, rows=3)[2]["prediction"] == ["blue", "red"]
    for matrix in (MATRIX, pd.DataFrame(MATRIX, columns=["red", "blue"])):
        PromptClassifier(**FAST).fit(TEXTS, matrix, dev=(TEXTS, MATRIX)).save(tmp_path / "model", overwrite=True)
        loaded = PromptClassifier.load(tmp_path / "model")
        assert loaded.predict(TEXTS).tolist() == loaded.predict_proba(TEXTS).round().tolist() == MATRIX.tolist()
        assert loaded.score(TEXTS, MATRIX) == loaded.evaluate(TEXTS, MATRIX)["micro_f1"] == 1


def test_the_command_line(run, tmp_path):
    flags = write_csv(tmp_path / "flags.csv", [["text", "red", "blue"], *np.c_[TEXTS, MATRIX]])
    model = "--model", tmp_path / "model"
    assert run("fit", flags, "--out", model[1], "--method", FAST["method"], "--columns", "label=red,blue")[0] == 0
    assert "micro F1 1.0000" in run("evaluate", flags, *model)[1]
    assert [json.loads(line)["prediction"] for line in run("predict", flags, *model)[1].splitlines()] == SETS
    assert "prediction  'red'" in run("inspect", flags, *model)[1]
    for suffix in ("csv", "parquet", "xlsx"):
        out = tmp_path / f"out.{suffix}"
        assert run("predict", flags, *model, "--out", out)[0] == 0
        report = run("evaluate", out, *model, "--json", "--columns", "label=prediction")[1]
        assert json.loads(report)["accuracy"] == 1
    assert "no confusion matrix" in run("evaluate", flags, *model, "--plot", tmp_path / "a.png")[2]


def test_other_methods_say_that_they_take_one_label():
    with pytest.raises(JaxpromptError, match="Only the method 'auto'"):
        PromptClassifier(**QUICK).fit(TEXTS[2:3] + TEXTS, SETS[2:3] + SETS)


def test_classes_that_may_be_intervals_are_asked_about(tiny_defaults):
    with pytest.raises(JaxpromptError, match=r"'\[0, 5\]' may be an interval"):
        PromptClassifier().fit(["a", "b", "c"], ["[0, 5]", "(5, 10]", "[0, 5]"])


def test_separators_may_be_mixed():
    data = opened(TEXTS[:5], labels=["a", "b", "a|b", "a;b", "b, a"])
    assert data.classes() == ["a", "b"]


@pytest.mark.parametrize(
    "labels", [["a", "b", "a|c"], ["a|b", "b|c", "c|a"], ["a", "b", "a, c", "b, c"], ["a", "b", "a/b"]]
)
def test_labels_that_may_be_joined_are_asked_about(labels):
    with pytest.raises(JaxpromptError, match="may be one class, or two labels"):
        opened(TEXTS[: len(labels)], labels=labels)
    assert len(list(opened(TEXTS[: len(labels)], True, labels))[-1].label) == 2


def test_one_double_label_does_not_change_the_task():
    with pytest.raises(JaxpromptError, match="row 15: 'a, b' is several labels, and only 1 of 16"):
        opened(TEXTS, labels=[*"ab" * 7, "a, b", "a"])
    with pytest.raises(JaxpromptError, match="row 3: 'a;b' is several labels, which only the method 'auto'"):
        PromptClassifier(**QUICK).fit(TEXTS[:3], ["a", "b", "a;b"])


def test_rows_can_be_weighted_in_a_score():
    classifier = PromptClassifier(**FAST).fit(TEXTS, SETS)
    assert classifier.score(TEXTS[:3], [["red"], ["red"], ["red", "blue"]], sample_weight=[1, 6, 1]) == 0.25
