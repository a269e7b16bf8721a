"""Suggesting rows, fitting on several files, reviewing labels, and knowing when to ask a person."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import LABELS, TEXTS, write_csv
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.metrics.abstention import coverage_report
from jaxprompt.strategies import suggesting
from jaxprompt.strategies.auto.reviewing import confused_pairs
from jaxprompt.strategies.suggesting import Pool, choose_rows

pytestmark = pytest.mark.usefixtures("tiny_defaults")
FAST = {"precision": "float32", "verbose": False, "method": "auto:fast=true"}
ENDINGS = ("one", "two", "the end", "a box", "we like", "it was", "is good", "so bad")
POOL = [f"{colour} " * 8 + ending for ending in ENDINGS for colour in ("red", "blue")]
TRUTH = ["negative", "positive"] * len(ENDINGS)


@pytest.fixture
def classifier(tiny_defaults):
    return PromptClassifier(**FAST).fit(TEXTS, LABELS)


def pool_of(probabilities, embeddings, seed=0):
    checksums = np.random.default_rng(seed).integers(2**32, size=len(probabilities), dtype=np.uint32)
    return Pool(np.arange(len(probabilities)).astype(object), checksums, np.array(probabilities), np.array(embeddings))


def test_suggestions_are_uncertain_and_varied():
    group = np.repeat(np.arange(4), 50)
    first = np.array([0.5, 0.55, 0.999, 0.001])[group]
    embeddings = np.eye(4)[group] + np.random.default_rng(0).normal(0, 0.01, (200, 4))
    chosen = choose_rows([pool_of(np.stack([first, 1 - first], 1), embeddings)], np.array([5, 5]), 2)
    assert sorted(group[chosen.rows.astype(int)]) == [0, 1]


def test_one_row_of_an_empty_class_is_found_in_a_pool_that_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(suggesting, "_LEAST_SHORTLIST", 50)
    sizes, worth = [], suggesting._worth
    monkeypatch.setattr(suggesting, "_worth", lambda shares, *rest: sizes.append(len(shares)) or worth(shares, *rest))

    def chunks():
        for seed in range(30):
            shares = np.tile([0.5, 0.499, 0.001], (100, 1))
            shares[7] = [0.005, 0.005, 0.99] if seed == 3 else shares[7]
            yield pool_of(shares, np.random.default_rng(seed).normal(size=(100, 4)), seed)

    assert choose_rows(chunks(), np.array([5, 5, 0]), 4).probabilities[0, 2] == 0.99
    assert max(sizes) <= 151


def test_suggest_skips_what_is_labelled_blank_or_repeated(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    texts = [*TEXTS, f"  {TEXTS[3]} ", "", *POOL[:4], *POOL[:2]]
    pool = pd.DataFrame({"text": texts, "Label": None}, index=100 + np.arange(len(texts)))
    pool.loc[pool.text == POOL[3], "Label"] = "positive"
    found = PromptClassifier.load(tmp_path / "model").suggest(pool)
    assert sorted(found.text) == sorted(POOL[:3])
    assert found.text.tolist() == pool.text[found.index].tolist()
    assert found.label.isna().all()
    with pytest.raises(JaxpromptError, match="Give a pool of new texts"):
        classifier.suggest(TEXTS)


def test_a_tuned_model_suggests_too(fitted):
    found = fitted.suggest([*TEXTS, *POOL], rows=5)
    assert len(set(found.text) & set(POOL)) == 5
    assert found.prediction.tolist() == fitted.predict(found.text).tolist()


def test_the_loop_on_the_command_line(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fast, truth = ("--method", "auto:fast=true"), dict(zip(POOL, TRUTH, strict=True))
    names = {"negative": "bad news", "positive": "good news"}  # names of several words must not be taken for texts
    write_csv(tmp_path / "classes.csv", [["label", "description"], ["bad news", "red red"], ["good news", "blue blue"]])
    write_csv(tmp_path / "pool.csv", [["id", "message"], *enumerate(POOL)])
    sheets, seen = [], []
    for round_number in range(2):
        assert run("fit", *sheets, "--descriptions", "classes.csv", *fast, "--out", "model", "--overwrite")[0] == 0
        sheets.append(f"next{round_number}.xlsx")
        assert run("suggest", "pool.csv", "--model", "model", "--rows", 2, "--out", sheets[-1])[0] == 0
        sheet = (book := openpyxl.load_workbook(sheets[-1])).active
        assert [cell.value for cell in sheet[1]] == ["id", "message", "label", "prediction", "confidence", "novelty"]
        for _, message, label, *_ in sheet.iter_rows(min_row=2):
            assert label.value is None
            label.value = names[truth[message.value]]
            seen.append(message.value)
        book.save(sheets[-1])
    assert len(set(seen)) == 4
    assert run("fit", *sheets, "--descriptions", "classes.csv", *fast, "--out", "model", "--overwrite")[0] == 0
    assert PromptClassifier.load("model").predictor_.labelled.counts.sum() == 4
    status, _, errors = run("suggest", "pool.csv", "--model", "model", "--out", sheets[0])
    assert (status, "not an unedited earlier output" in errors) == (1, True)


def test_chosen_rows_keep_their_number_formats(classifier, tmp_path):
    (book := openpyxl.Workbook()).active.append(["text", "code"])
    for at, text in enumerate(POOL):
        book.active.append([text, at])
        book.active.cell(at + 2, 2).number_format = "0" * (at + 1)
    book.save(tmp_path / "pool.xlsx")
    classifier.suggest(tmp_path / "pool.xlsx", tmp_path / "next.xlsx", rows=8)
    codes = [row[1] for row in openpyxl.load_workbook(tmp_path / "next.xlsx").active.iter_rows(min_row=2)]
    assert [len(cell.number_format) - 1 for cell in codes] == [cell.value for cell in codes]


def test_several_files_fit_like_one_and_the_last_label_wins(classifier, tmp_path):
    wrong = [*zip(TEXTS[:4], LABELS[:4], strict=True), (TEXTS[4], "positive")]
    first = write_csv(tmp_path / "a.csv", [["review", "category"], *wrong])
    second = write_csv(
        tmp_path / "b.tsv", [["label", "text"], *zip(LABELS[4:], TEXTS[4:], strict=True)], delimiter="\t"
    )
    for sources in ([first, str(second)], [pd.read_csv(first), pd.read_csv(second, sep="\t")]):
        joined = PromptClassifier(**FAST).fit(sources)
        assert_allclose(joined.predict_proba(POOL), classifier.predict_proba(POOL), atol=1e-5)
    assert joined.columns_ == {"text": "review", "label": "category"}


def test_an_error_in_one_of_several_files_names_that_file(train_csv, tmp_path):
    second = write_csv(tmp_path / "b.csv", [["text", "label"], [POOL[0], "negative"], [POOL[1], "positiv"]])
    with pytest.raises(JaxpromptError, match=r"b\.csv, row 3: the label 'positiv'"):
        PromptClassifier(descriptions=["negative", "positive"], **FAST).fit([train_csv, second])
    with pytest.raises(JaxpromptError, match="no label column"):
        PromptClassifier(**FAST).fit(["A fine film.", "Dull"])


def test_several_files_may_each_have_a_column_of_weights(tmp_path):
    rows, weights = list(zip(TEXTS, LABELS, range(1, 9), strict=True)), range(1, 9)
    files = [write_csv(tmp_path / f"{at}.csv", [["text", "label", "w"], *rows[at : at + 4]]) for at in (0, 4)]
    joined = PromptClassifier(**FAST).fit(files, sample_weight="w")
    whole = PromptClassifier(**FAST).fit(TEXTS, LABELS, sample_weight=list(weights))
    assert_allclose(joined.predict_proba(POOL), whole.predict_proba(POOL), atol=1e-5)


def test_review_puts_a_flipped_label_first(tmp_path, run):
    labels = [*TRUTH[:5], "negative", *TRUTH[6:]]
    found, confused = PromptClassifier(**FAST).review(POOL, labels)
    assert found[["row", "text", "label", "prediction"]].iloc[0].tolist() == [6, POOL[5], "negative", "positive"]
    assert found.label_probability[0] < 0.5 < found.label_probability.median()
    assert found.nearest[0].count("(positive): blue") >= 2
    assert "row 6 " not in found.nearest[0]
    assert confused.empty
    source = write_csv(tmp_path / "rows.csv", [["message", "category"], *zip(POOL, labels, strict=True)])
    status, output, errors = run("review", source, "--method", "auto:fast=true", "--rows", 2)
    first, _ = map(json.loads, output.splitlines())
    assert (status, first["message"], first["row"], "of 16 labels" in errors) == (0, POOL[5], 7, True)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_a_reviewed_file_can_be_fitted_on(tmp_path, suffix):
    rows = pd.DataFrame({"message": POOL, "category": TRUTH})
    PromptClassifier(**FAST).review(rows, out=(out := tmp_path / f"doubts.{suffix}"))
    assert PromptClassifier(**FAST).fit(out).columns_ == {"text": "message", "label": "category"}


def test_review_of_several_labels_a_row():
    labels = [[label, "colour"] for label in TRUTH[:-1]] + [["negative", "colour"]]
    assert PromptClassifier(**FAST).review(POOL, labels).rows.row[0] == 16


def test_classes_that_are_taken_for_each_other_are_paired():
    labels = np.repeat([0, 1, 2], 10)
    guesses = np.array([0] * 9 + [1] + [1] * 6 + [2] * 4 + [2] * 7 + [1] * 3)
    assert confused_pairs(labels, np.eye(3)[guesses]) == [(1, 2, 7, 0.35)]


def test_the_threshold_keeps_the_most_rows_at_the_wanted_accuracy():
    report = coverage_report([0.9, 0.8, 0.7, 0.7, 0.6, 0.5], np.array([1, 1, 1, 0, 1, 0], bool), 0.8)
    assert report["threshold"] == {"min_confidence": 0.6, "coverage": 5 / 6, "accuracy": 0.8}
    assert [point["accuracy"] for point in report["coverage"]] == [1, 1, 0.75, 0.8, 4 / 6]
    assert coverage_report([0.9, 0.9], np.array([True, False]), 0.8)["threshold"] is None


def test_evaluates_threshold_does_what_it_says(classifier, tmp_path):
    labels = np.array(TRUTH)
    unsure = classifier.predict_proba(POOL).max(axis=1).argmin()
    labels[unsure] = ({*TRUTH} - {classifier.predict(POOL)[unsure]}).pop()
    threshold = classifier.evaluate(POOL, labels, target_accuracy=1, plot=tmp_path / "plot.svg")["threshold"]
    guesses = classifier.predict(POOL, min_confidence=threshold["min_confidence"])
    answered = pd.notna(guesses)
    assert answered.mean() == threshold["coverage"] < 1
    assert (guesses == labels)[answered].all()
    assert "Share of rows answered" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_every_format_has_confidence_and_novelty(classifier, tmp_path, suffix):
    texts = [TEXTS[0], "9 ? ? zebra quickly"]
    frame = classifier.predict_frame(texts)
    assert_allclose(frame.confidence, classifier.predict_proba(texts).max(axis=1))
    assert 0 <= frame.novelty[0] < frame.novelty[1] <= 1
    classifier.predict_file(texts, out := tmp_path / f"out.{suffix}")
    readers = {"csv": pd.read_csv, "xlsx": pd.read_excel, "parquet": pd.read_parquet}
    written = readers[suffix](out) if suffix in readers else pd.read_json(out, lines=True)
    assert_allclose(written[["confidence", "novelty"]], frame[["confidence", "novelty"]], atol=1e-6)


def test_novelty_survives_saving_and_new_parameters(classifier, tmp_path):
    classifier.with_params(classifier.as_function()[1]).save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert_allclose(loaded.predict_frame(POOL).novelty, classifier.predict_frame(POOL).novelty, atol=1e-6)


def test_a_model_without_class_means_reports_its_entropy(fitted):
    shares = fitted.predict_proba(POOL)
    assert_allclose(fitted.predict_frame(POOL).novelty, -(shares * np.log2(shares)).sum(axis=1), atol=1e-9)


def test_rows_left_blank_in_a_sheet_are_not_rows_with_no_label():
    labels = [label if at % 3 else "negative|positive" for at, label in enumerate(LABELS)]
    base = pd.DataFrame({"text": TEXTS, "label": labels})
    sheet = PromptClassifier(**FAST).fit(base).suggest(POOL, rows=16)
    sheet.loc[:1, "label"] = ["negative", "positive"]
    whole, filled = (PromptClassifier(**FAST).fit([base, part]) for part in (sheet, sheet.head(2)))
    assert_allclose(whole.predict_proba(POOL), filled.predict_proba(POOL))


@pytest.mark.parametrize("columns", [None, {"label": 1, "text": 2}, {"label": -2, "text": -1}])
def test_a_file_with_no_header_fits_with_its_sheet_and_its_review(classifier, tmp_path, columns):
    first = write_csv(tmp_path / "a.csv", zip(TRUTH, POOL, strict=True))
    sheet = classifier.suggest(pd.DataFrame({"text": ["red one", "red two"], "Label": None})).assign(label="negative")
    PromptClassifier(**FAST).review(first, out=tmp_path / "d.csv", rows=3, columns=columns)
    joined = PromptClassifier(**FAST).fit([sheet, first, tmp_path / "d.csv"], columns=columns)
    assert joined.predictor_.labelled.counts.tolist() == [10, 8]


def test_columns_of_flags_in_several_files():
    first = pd.DataFrame({"text": TEXTS, "toxic": [0, 1] * 4, "spam": [0, 0, 1, 1] * 2})
    second = pd.DataFrame({"text": POOL[:4], "toxic": [0, 1] * 2, "spam": 0})
    fitted = PromptClassifier(**FAST).fit([first, second], columns={"label": "toxic,spam"})
    assert dict(zip(fitted.classes_, fitted.predictor_.labelled.counts, strict=True)) == {"spam": 4, "toxic": 6}


def test_an_unedited_review_changes_nothing(tmp_path):
    rows = pd.DataFrame({"text": [f"@{text}" for text in (*POOL, *POOL[:1] * 3)], "label": [*"-+" * 8, *"--+"]})
    PromptClassifier(**FAST).review(rows, out=tmp_path / "d.csv", rows=1)
    alone, both = (
        PromptClassifier(**FAST).fit(data).predictor_.labelled for data in (rows, [rows, tmp_path / "d.csv"])
    )
    assert (both.counts.tolist(), both.checksums.tolist()) == (alone.counts.tolist(), alone.checksums.tolist())


def test_a_review_of_several_files_names_them_and_replaces_none(train_csv, tmp_path, run):
    second = write_csv(tmp_path / "b.csv", [["text", "label"], *zip(POOL[:2], TRUTH, strict=False)])
    found = PromptClassifier(**FAST).review([train_csv, second]).rows.set_index("text")
    assert found.loc[POOL[1], ["input_file", "row"]].tolist() == [str(second), 3]
    status, _, errors = run("review", train_csv, second, "--out", second, "--overwrite")
    assert (status, "is the input" in errors) == (1, True)
