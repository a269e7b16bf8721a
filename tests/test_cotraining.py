import json

import jax
import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TINY, WORDS, write_csv
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt import functional as F
from jaxprompt.data import Dataset, read
from jaxprompt.methods import CoTrain
from jaxprompt.methods.core.prompt_bias import is_imbalanced
from jaxprompt.strategies.cotrain.label_model import LabelModelStudent
from jaxprompt.strategies.cotrain.loop import (
    PseudoLabels,
    Turn,
    _evened,
    _fault,
    _take_turn,
    _undrifted_shares,
    cotrain,
)

POOL = [f"{colour} {at}" for at in range(32) for colour in ("red red", "blue blue")]
LINE = np.array([[0], [1], [2.5], [4.5], [5], [7.5]])


@pytest.fixture(autouse=True)
def _private_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxprompt.strategies.cotrain.strategy.cache_folder", lambda: tmp_path / "cache")


def test_the_papers_formulas():
    prior = F.content_free_prior(np.log([[0.3, 0.1], [0.2, 0.2], [0.1, 0.1]]))
    assert_allclose(np.exp(F.calibrate(np.log([0.22, 0.18]), prior)), [0.448980, 0.551020], atol=1e-6)
    logits = F.label_model_logits(
        [[[0.5, 0.3, 0.2], [0.3, 0.6, 0.1]]], *F.label_model_start([[0.8, 0.2], [0.5, 0.5]], 3)
    )
    assert_allclose(logits, [[1.297011, 1.586099]], atol=1e-6)
    labels, scores = np.array([0, 0, 1, 1, 1, 1]), [0.9, 0.8, 0.95, 0.7, 0.6, 0.55]
    with_self = jax.jit(lambda features: F.cut_statistic(features, labels, 2, k=3))(LINE)
    assert_allclose(with_self, [-1.663215, -1.548277, -0.334497, -1.133893, -1.117535, -1.015213], atol=1e-5)
    without = F.cut_statistic(LINE, labels, 2, k=2, include_self=False)
    assert_allclose(without, [-0.877058, -0.662589, 0.633750, -0.948683, -0.928477, -0.997785], atol=1e-5)
    assert np.flatnonzero(F.select_confident(-with_self, labels, 3)).tolist() == [0, 1, 3]
    assert np.flatnonzero(F.select_confident(scores, [0, 0, 0, 0, 1, 1], 3)).tolist() == [0, 1, 2]


def test_degenerate_input_stays_finite():
    assert not F.cut_statistic(LINE, np.zeros(6, int), 2).any()
    assert np.isfinite(
        jax.grad(lambda x: F.cut_statistic(x, np.arange(6) % 2, 2).sum())(np.ones((6, 2), np.float32))
    ).all()
    assert np.isfinite(F.calibrate([0.0, 1.0], [-np.inf, 0.0])).all()


@pytest.mark.parametrize(("task", "right"), [("rte", 174), ("cb", 43), ("trec", 386)])
def test_the_untrained_label_model_on_gpt3s_outputs(task, right, data_folder):
    files = [data_folder / f"gpt3-outputs/{task}-{name}" for name in ("calibration.json", "test.jsonl")]
    data = Dataset(read(files[1]), labelled=True)
    predictor = PromptClassifier(probabilities=files)._predictor(data.fields)
    student = LabelModelStudent(predictor, [item.fields for item in data], lambda done: None)
    guesses = student.look(student.untrained())[0].argmax(axis=1)
    assert sum(predictor.task.classes[guess] == item.label for guess, item in zip(guesses, data, strict=True)) == right


def test_a_biased_prompt_on_balanced_pairs_is_not_taken_for_unequal_classes(data_folder):
    """GPT-3 answers "entailment" to four fifths of RTE's training pairs, of which half are."""
    files = [data_folder / f"gpt3-outputs/rte-{name}" for name in ("calibration.json", "train.jsonl")]
    data = Dataset(read(files[1]))
    rows, saved = [item.fields for item in data], PromptClassifier(probabilities=files)._predictor(data.fields)
    student = LabelModelStudent(saved, rows, lambda done: None)
    assert not is_imbalanced(saved, rows, student.look(student.untrained())[0], np.zeros(2))


def test_the_uncalibrated_mean_of_gpt3s_prompts(run, data_folder):
    files = [data_folder / f"gpt3-outputs/cb-{name}" for name in ("calibration.json", "test.jsonl")]
    plain, calibrated = (
        json.loads(run("evaluate", files[1], "--json", "--probabilities", *files, *more)[1])
        for more in ([], ["--calibrate"])
    )
    assert plain["accuracy"] == pytest.approx(0.607, abs=5e-4)
    assert calibrated["accuracy"] > plain["accuracy"]


@pytest.fixture
def saved_probabilities(tmp_path):
    """The first prompt is right on most rows, and the second always leans one way."""
    random = np.random.default_rng(0)
    shares = np.clip(np.arange(len(POOL)) % 2 * 0.4 + 0.3 + random.normal(0, 0.15, len(POOL)), 0.01, 0.99)
    rows = [
        {"text": text, "probs": [[share, 1 - share, 0], [0.7, 0.2, 0.1]]}
        for text, share in zip(POOL, shares, strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    header = {"classes": ["positive", "negative"], "content_free": [[0.5, 0.5], [0.78, 0.22]]}
    (tmp_path / "header.json").write_text(json.dumps(header))
    return [str(tmp_path / name) for name in ("header.json", "rows.jsonl")]


def test_the_small_model_beats_its_teacher_and_is_what_is_saved(saved_probabilities, run, tmp_path):
    method = f"cotrain:small_model={TINY},small_layers=1,small_rate=3e-3,rounds=1"
    arguments = ["--unlabeled", saved_probabilities[1], "--probabilities", *saved_probabilities, "--method", method]
    status, _, progress = run("fit", "--out", tmp_path / "model", *arguments)
    assert status == 0
    assert progress.count("agrees with the other") == 2
    small = PromptClassifier.load(tmp_path / "model")
    teacher = PromptClassifier(probabilities=saved_probabilities, method="calibrate")
    assert small.score(POOL, LABELS * 8) > teacher.score(POOL, LABELS * 8) > 0.8
    assert [part.name for part in small.method] == ["finetune"]
    with pytest.raises(JaxpromptError, match="No probabilities were saved for 'new'"):
        teacher.predict(["new"])


@pytest.mark.parametrize("name", ["masked", "t5"])
def test_a_model_that_runs_here_is_tuned_in_its_turn(name, family, tmp_path):
    options = {"train_layers": 1} if name == "masked" else {"model": family(name), "learning_rate": None}
    method = CoTrain(TINY, rounds=1, small_layers=1, small_rate=3e-3, keep="prompted")
    classifier = PromptClassifier(**QUICK | options, template=TEMPLATE, words=WORDS, method=method)
    if name == "masked":
        classifier.fit(POOL[::3], LABELS * 2 + LABELS[:6], unlabeled=POOL)
        assert classifier.small_.score(POOL, LABELS * 8) > 0.9
    else:
        # A random model has no opinion, so half of the texts are given to each class.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "jaxprompt.predictors.base.Predictor.corrected",
                lambda self, rows, chosen, logits: logits - np.median(logits, 0),
            )
            classifier.fit(unlabeled=POOL)
        assert classifier.predictor_.trained_params.keys() == {"prompt.vectors"}
    assert [report["model"] for report in classifier.rounds_] == ["prompted", "small", "prompted"]
    classifier.save(tmp_path / "model")
    assert_allclose(
        PromptClassifier.load(tmp_path / "model").predict_proba(POOL), classifier.prompted_.predict_proba(POOL)
    )


class Scripted:
    """Its nth model labels the given share of 90 texts as class 1."""

    def __init__(self, *shares):
        self.shares, self.lessons = shares, []

    def learn(self, train, check):
        assert set(train.places).isdisjoint(check.places if check else ())
        self.lessons.append(len(set(train.places)))
        if (share := self.shares[len(self.lessons) - 1]) is None:
            raise KeyboardInterrupt
        return share

    def look(self, share):
        return np.stack([np.zeros(90), share * 90 - 0.5 - np.arange(90)], axis=1), np.zeros((90, 1))


def scripted(tmp_path, prompted, small, start=0.5, imbalanced=False, **settings):
    said = []
    outcome = cotrain(
        CoTrain(**settings),
        (prompted, small),
        lambda: start,
        lambda *_: imbalanced,
        "ab",
        0,
        tmp_path / "journal",
        said.append,
    )
    return outcome, said


def test_coverage_grows_and_distillation_stops_early(tmp_path):
    prompted, small = Scripted(0.4, 0.41, 0.42), Scripted(0.6, 0.61, 0.62)
    outcome, _ = scripted(tmp_path, prompted, small, rounds=3)
    assert prompted.lessons == small.lessons == [36, 43, 50]
    assert outcome[:2] == (0.42, 0.62)
    assert outcome.rounds[1]["balance"] == pytest.approx({"a": 0.4, "b": 0.6})
    assert outcome.rounds[1]["agreement"] == pytest.approx(0.9)
    assert scripted(tmp_path, Scripted(), Scripted(0.6), distill=True)[0][:2] == (0.5, 0.6)


def test_a_rare_class_keeps_its_share_and_is_repeated_to_even_the_lesson():
    logits = np.array([[9.0, 0]] * 160 + [[0, 1]] * 40)  # the model is surest of its favourite
    turn = _take_turn(logits, None, CoTrain(), 0.5, [0])
    assert np.mean(turn.train.labels) == pytest.approx(0.2, abs=0.03)
    assert np.mean(_evened(turn.train).labels) == 0.5


def test_a_collapse_keeps_the_last_sound_models_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="round 2 the small model collapsed"):
        assert scripted(tmp_path, Scripted(0.4, 0.3), Scripted(0.6, 0.95))[0][:2] == (0.4, 0.6)
    with pytest.raises(JaxpromptError, match="'calibrate'"):
        scripted(tmp_path, Scripted(), Scripted(), start=0.985)
    assert scripted(tmp_path, Scripted(0.9), Scripted(0.88), rounds=1)[0][:2] == (0.9, 0.88)


def test_a_small_model_that_is_worse_than_its_teacher_is_not_kept(tmp_path):
    class Contrary(Scripted):
        def look(self, share):
            return -super().look(share)[0], np.zeros((90, 1))

    with pytest.warns(UserWarning, match="no better than chance.*the prompted model that it started from"):
        assert scripted(tmp_path, Scripted(), Contrary(0.5))[0][:2] == (0.5, None)
    turns = [Turn([0, 1, 2] * 9, PseudoLabels([0, 1, 2], [0, 1, 2]), None), Turn([0, 1, 1] * 9, None, None)]
    assert _fault(*turns, "abc") == "stopped predicting 'c'"


@pytest.mark.parametrize(("imbalanced", "share"), [(False, 0.5), (True, 0.8)])
def test_classes_are_evened_only_if_the_texts_are_balanced(tmp_path, imbalanced, share):
    class Counting(Scripted):
        def learn(self, train, check):
            self.share = np.mean(train.labels)
            return 0.8

    scripted(tmp_path, Scripted(), small := Counting(), start=0.8, imbalanced=imbalanced, distill=True)
    assert small.share == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(
    ("start", "end", "imbalanced", "corrected"),
    [(70, 55, False, None), (52, 28, False, 0.5), (60, 80, False, 0.6), (60, 80, True, None), (60, 50, True, 0.6)],
)
def test_class_shares_that_drift_are_put_back(start, end, imbalanced, corrected):
    none = PseudoLabels([], [])
    first, last = (Turn([0] * count + [1] * (100 - count), none, none, imbalanced) for count in (start, end))
    shares = _undrifted_shares(first, last, 2)
    assert shares is None if corrected is None else shares[0] == pytest.approx(corrected)


def test_an_interrupted_run_resumes_at_its_turn(tmp_path):
    expected, _ = scripted(tmp_path, Scripted(0.4, 0.41, 0.42), Scripted(0.6, 0.61, 0.62), rounds=3)
    with pytest.raises(KeyboardInterrupt):
        scripted(tmp_path, Scripted(0.4, 0.41), Scripted(0.6, 0.61, None), rounds=3)
    assert scripted(tmp_path, Scripted(0.42), Scripted(0.62), rounds=3)[0] == expected
    assert not (tmp_path / "journal").exists()


def test_mistakes(run, train_csv, tmp_path):
    common = ["--out", tmp_path / "model", "--model", TINY, "--method", "cotrain"]
    words, few = (
        ["--words", "negative=terrible", "positive=great"],
        write_csv(tmp_path / "few.csv", [["text"], ["a"], ["b"]]),
    )
    assert "needs unlabelled texts" in run("fit", train_csv, *common, *words)[2]
    assert "at least 20" in run("fit", "--unlabeled", few, *common, *words)[2]
    assert "label word" in run("fit", "--unlabeled", few, *common)[2]
