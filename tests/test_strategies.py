"""A sweep's trial is a strategy's fit, so it scores as the estimator does."""

import json
import sys
from pathlib import Path

import pytest
from conftest import LABELS, TEMPLATE, TEXTS, WORDS, write_csv
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier, sweep
from jaxprompt.data.benchmarks.corpora import Corpus
from jaxprompt.methods.core import registry
from jaxprompt.metrics.scores import SCORES

EXAMPLE = Path(__file__).parents[1] / "examples/self_training.py"
PLACES = ["on the way", "to the office", "and the box", "it is", "it was", "in the box"]
ROWS = [
    [f"{colour} {place} {other}", label, domain]
    for place, domain in zip(PLACES, ["home", "work"] * 3, strict=True)
    for other in PLACES[:3]
    for colour, label in (("red red", "negative"), ("blue blue", "positive"))
]
TWO = [TEMPLATE, "{text} This is {mask}."]


@pytest.fixture
def files(tmp_path):
    header = ["text", "label", "domain"]
    test = [[text.replace("red red", "red"), label, domain] for text, label, domain in ROWS]
    test[0][1], test[3][1] = "positive", "negative"
    return {
        "train": str(write_csv(tmp_path / "train.csv", [header, *ROWS])),
        "test": str(write_csv(tmp_path / "test.csv", [header, *test])),
        "unlabeled": str(write_csv(tmp_path / "pool.csv", [["text"], *([f"{row[0]} box"] for row in ROWS)])),
    }


@pytest.fixture
def self_training(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield EXAMPLE
    sys.modules.pop(EXAMPLE.stem, None)


@pytest.mark.parametrize("name", ["cloze", "auto", "ensemble", "pet", "cotrain", "lotclass", "pada", "retrieval"])
def test_a_trial_scores_as_the_estimator_does(name, files, shallow, family, tiny_defaults, tmp_path):
    tuned = {"model": shallow, "words": WORDS, "steps": 20, "learning_rate": 1e-2, "method": name}
    options = {"precision": "float32"} | {
        "cloze": tuned,
        "auto": {"method": "auto"},
        "ensemble": tuned | {"template": TWO, "method": "ensemble:rule=learned"},
        "pet": tuned | {"template": TWO},
        "cotrain": tuned | {"method": f"cotrain:small_model={shallow},small_rate=0.01,rounds=1"},
        "lotclass": tuned | {"method": "lotclass:least=1", "words": {"negative": "red", "positive": "blue"}},
        "pada": {"model": family("bart"), "method": "pada", "steps": 10},
        "retrieval": {"model": shallow, "words": WORDS, "method": "retrieval"},
    }[name]
    shots = 0 if name in ("lotclass", "retrieval") else 4
    config = options | {"shots": shots, "split_seeds": [13], "metric": "macro_f1", "tasks": {"colours": files}}
    (line,) = sweep.run(config, tmp_path / "runs", verbose=False).to_dict("records")
    assert line["status"] == "done", line["error"]

    data = {} if name in ("cloze", "ensemble", "pada") else {"unlabeled": files["unlabeled"]}
    if shots:
        train, dev = Corpus("colours", files, ("text", "domain") if name == "pada" else None, {}).split(shots, 13)
        data |= {"X": train.table} | ({} if name == "cotrain" else {"dev": dev.table})
    classifier = PromptClassifier(**options, verbose=False).fit(**data)
    report = classifier.evaluate(files["test"])
    keys = ("n", *SCORES, "calibration_error")
    assert line["test_metrics"] == pytest.approx({key: report[key] for key in keys}, abs=1e-4)
    if shots:
        assert line["dev_score"] == pytest.approx(classifier.evaluate(dev.table)["macro_f1"])
    histories = sweep.histories(tmp_path / "runs")
    assert_allclose(histories[line["trial"]].losses if histories else [], classifier.history_.losses, atol=1e-4)


def test_auto_can_be_compared_with_a_tuned_method(files, shallow, tiny_defaults):
    config = {"model": shallow, "shots": 4, "split_seeds": [13], "tasks": {"colours": files}}
    config |= {"compare": {"method": ["auto", "cloze"]}, "tune": {"learning_rate": [1e-3, 1e-2]}}
    trials = sweep.run(config, dry_run=True)
    assert trials.groupby("method").trial.nunique().to_dict() == {"auto": 1, "cloze": 2}
    assert set(trials.status) == {"pending"}


def test_without_a_file_the_unused_training_rows_are_the_unlabelled_texts(files, shallow):
    from jaxprompt.sweep.grid import read_grid
    from jaxprompt.sweep.specs import resolve

    task = {"train": files["train"], "words": WORDS, "test": files["test"]}
    config = {"model": shallow, "method": "pet", "shots": 2, "split_seeds": [13], "tasks": {"colours": task}}
    ((_, _, spec),) = resolve(read_grid(config))
    used = [*spec.data.train.rows, *spec.data.dev.rows, *(item.fields for item in spec.test)]
    assert spec.data.unlabelled and not [row for row in spec.data.unlabelled if row in used]


def test_the_manuals_strategy_is_swept_and_saved(run, self_training, files, shallow, tmp_path):
    assert len(self_training.read_text().splitlines()) < 60
    common = {"model": shallow, "steps": 20, "learning_rate": 0.01, "method": "self-training:rounds=1"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (common | {"shots": 8, "split_seeds": [13]}).items()]
    lines += ["[tasks.colours]", *(f"{key} = {json.dumps(path)}" for key, path in files.items())]
    (config := tmp_path / "sweep.toml").write_text("\n".join(lines))
    assert "Unknown method 'self-training'" in run("sweep", config, "--out", tmp_path / "runs")[2]
    assert run("sweep", config, "--out", tmp_path / "runs", "--import", self_training)[0] == 0
    assert list(sweep.load(tmp_path / "runs").loc[0, ["status", "steps_taken"]]) == ["done", 20]

    classifier = PromptClassifier(**common, verbose=False).fit(TEXTS, LABELS, unlabeled=files["unlabeled"])
    assert classifier.history_ != PromptClassifier(**common | {"method": None}).fit(TEXTS, LABELS).history_
    classifier.save(tmp_path / "model")
    assert_allclose(PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), classifier.predict_proba(TEXTS))
    with pytest.raises(JaxpromptError, match="'self-training' needs unlabelled texts"):
        classifier.fit(TEXTS, LABELS)
    assert "no module 'nowhere'" in run("sweep", config, "--import", "nowhere")[2]


def test_unlabelled_texts_do_not_stop_a_named_model_from_being_tuned(shallow):
    plain = PromptClassifier(shallow, verbose=False).fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match="the unlabelled texts are not used"):
        with_texts = PromptClassifier(shallow, verbose=False).fit(TEXTS, LABELS, unlabeled=TEXTS)
    assert with_texts.history_.losses == plain.history_.losses != []


def test_a_column_called_cloze_is_never_an_ensemble(files, shallow):
    config = {"model": shallow, "template": TWO, "shots": 2, "split_seeds": [13], "tasks": {"colours": files}}
    assert sweep.run(config, dry_run=True).method.tolist() == ["ensemble"]
    with pytest.raises(JaxpromptError, match="'cloze' would be an ensemble too"):
        sweep.run(config | {"compare": {"method": ["cloze", "pet"]}}, dry_run=True)
