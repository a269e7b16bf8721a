import csv
import datetime
import json
import os
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import LABELS, TEXTS, write_csv
from openpyxl import Workbook, load_workbook

from jaxprompt import JaxpromptError
from jaxprompt.data.schema import dataset
from jaxprompt.predictors.prompt_model import PromptModel

FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(dataset, "_CHUNK_ROWS", 3)


def read_back(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet", ".xlsx"])
def test_order_and_every_column_are_kept(fitted, tmp_path, suffix):
    rows = [[f"00{at}", text, 'é, "x"\nNA', "old"] for at, text in enumerate(TEXTS)]
    source = write_csv(tmp_path / "new.csv", [["id", "Text", "note", "prediction"], *rows])
    fitted.predict_file(source, tmp_path / f"out{suffix}")
    written = read_back(tmp_path / f"out{suffix}")
    assert [[row[key] for key in ("id", "Text", "note", "input_prediction")] for row in written] == rows
    assert [row["prediction"] for row in written] == LABELS
    shares = [float(row.get("probability_positive") or row["probabilities"]["positive"]) for row in written]
    assert shares == pytest.approx(fitted.predict_proba(TEXTS)[:, 1], abs=1e-6)


def test_formulas_stay_text(fitted, tmp_path):
    rows = [{"text": text, "=name": "-1.5"} for text in FORMULAS]
    fitted.predict_file(rows, tmp_path / "out.csv")
    assert [(row["text"], row["'=name"]) for row in read_back(tmp_path / "out.csv")] == [
        ("'" + text, "-1.5") for text in FORMULAS
    ]
    fitted.predict_file(rows, tmp_path / "out.xlsx")
    cells = load_workbook(tmp_path / "out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in FORMULAS]


def test_top_labels_and_abstention(fitted, tmp_path):
    confidence = fitted.predict_proba(TEXTS).max(axis=1)
    threshold = sum(sorted(confidence)[3:5]) / 2
    fitted.predict_file(TEXTS, tmp_path / "out.jsonl", top_k=5, min_confidence=threshold)
    rows = read_back(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in rows] == [
        label if sure else None for label, sure in zip(LABELS, confidence > threshold, strict=True)
    ]
    assert [row["top"] for row in rows] == [["negative", "positive"], ["positive", "negative"]] * 4


def test_parquet_types_survive_and_late_columns_appear(fitted, tmp_path):
    table = pa.table(
        {"text": ["a"], "day": [datetime.date(2026, 1, 2)], "n": pa.array([2**60], pa.uint64()), "tags": [["x"]]}
    )
    pq.write_table(table, tmp_path / "in.parquet")
    fitted.predict_file(tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names).to_pylist() == table.to_pylist()

    rows = [{"text": "a", "mixed": 1, "n": 1}] * 4 + [{"text": "b", "mixed": "x", "n": 0.5, "late": True}]
    fitted.predict_file(rows, tmp_path / "out.parquet", overwrite=True)
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (written["mixed"], written["n"], written["late"]) == ([*"1111x"], [1] * 4 + [0.5], [None] * 4 + [True])


def test_nothing_but_earlier_predictions_is_replaced(fitted, train_csv, tmp_path):
    before = train_csv.read_bytes()
    (tmp_path / "link.csv").symlink_to(train_csv)
    for out in (train_csv, tmp_path / "link.csv"):
        with pytest.raises(JaxpromptError, match="is the input"):
            fitted.predict_file(train_csv, out, overwrite=True)
    with pytest.raises(JaxpromptError, match="--overwrite"):
        fitted.predict_file(TEXTS, train_csv)
    assert train_csv.read_bytes() == before
    fitted.predict_file(TEXTS, train_csv, overwrite=True)
    fitted.predict_file(TEXTS[:2], train_csv)
    assert len(read_back(train_csv)) == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".xlsx"])
def test_an_interruption_leaves_the_old_file(fitted, tmp_path, monkeypatch, suffix):
    out = tmp_path / f"out{suffix}"
    fitted.predict_file(TEXTS[:1], out)
    before, first = out.read_bytes(), iter([fitted.predictor_.logits([{"text": "a"}] * 3)])

    def interrupted(*args):
        for logits in first:
            return logits
        raise KeyboardInterrupt

    monkeypatch.setattr(PromptModel, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted.predict_file(TEXTS, out)
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], before)


@pytest.mark.parametrize(
    ("name", "texts", "message"),
    [
        ("out.docx", TEXTS, "must be a file ending in"),
        ("train.csv/out.csv", TEXTS, "Cannot write in"),
        ("out.xlsx", ["a", "b" * 40_000], "row 2: an Excel cell"),
    ],
)
def test_bad_destinations_cost_no_prediction(fitted, train_csv, monkeypatch, name, texts, message):
    monkeypatch.setattr(PromptModel, "logits", lambda *args: pytest.fail("it predicted"))
    with pytest.raises(JaxpromptError, match=message):
        fitted.predict_file(texts, train_csv.parent / name)


def test_predictions_that_someone_has_annotated_are_kept(fitted, tmp_path):
    out = write_csv(tmp_path / "out.csv", [["text", "prediction", "probability_a", "notes"], ["x", "a", 1, "check"]])
    with pytest.raises(JaxpromptError, match="--overwrite"):
        fitted.predict_file(TEXTS, out)


def test_awkward_values(fitted, tmp_path):
    rows = [{"text": "a", "meta": {}, "n": 2**60 + 1, "m": [float("nan")]}] * 3 + [{"text": "b", "n": 0.5}]
    fitted.predict_file(rows, tmp_path / "out.parquet")
    fitted.predict_file(rows, tmp_path / "out.jsonl")
    assert [read_back(tmp_path / "out.parquet")[0][key] for key in ("meta", "n")] == ["{}", str(2**60 + 1)]
    assert read_back(tmp_path / "out.jsonl")[0]["m"] == [None]


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_plot_replaces_only_a_plot(fitted, tmp_path, suffix):
    for _ in range(2):
        fitted.evaluate(TEXTS, LABELS, plot=tmp_path / f"plot{suffix}")
    (tmp_path / f"photo{suffix}").write_text("mine")
    with pytest.raises(JaxpromptError, match="not an earlier plot"):
        fitted.evaluate(TEXTS, LABELS, plot=tmp_path / f"photo{suffix}")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_corrected_prediction_is_kept(fitted, tmp_path, suffix):
    fitted.predict_file(TEXTS, out := tmp_path / f"out{suffix}")
    out.write_text(edited := out.read_text().replace("negative", "positive"))
    with pytest.raises(JaxpromptError, match="--overwrite"):
        fitted.predict_file(TEXTS, out)
    assert out.read_text() == edited


def test_excel_is_told_the_encoding_where_it_matters(fitted, tmp_path):
    for text, start in (("café", b"\xef\xbb\xbftext,"), ("plain", b"text,")):
        fitted.predict_file([text], tmp_path / "out.csv")
        assert (tmp_path / "out.csv").read_bytes().startswith(start)


def test_cells_keep_their_type_and_format(fitted, tmp_path):
    book, cells = (
        Workbook(),
        [(42, "00000"), (datetime.datetime(2025, 6, 7), "dd/mm/yyyy"), (0.5, "0%"), (True, "General")],
    )
    for row in [["Report"], [], ["id", "day", "share", "paid", "text"], [*(value for value, _ in cells), "a red box"]]:
        book.active.append(row)
    for cell, (_, code) in zip(book.active[4], cells, strict=False):
        cell.number_format = code
    book.save(tmp_path / "in.xlsx")
    fitted.predict_file(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    assert [(cell.value, cell.number_format) for cell in load_workbook(tmp_path / "out.xlsx").active[2][:4]] == cells


@pytest.mark.parametrize("rows", [3, 3000])
def test_a_full_disk_gives_a_message_and_leaves_nothing(saved, tmp_path, rows):
    """A limit on the size of files stands in for the disk."""
    (scratch := tmp_path / "scratch").mkdir()
    source = write_csv(tmp_path / "in.csv", [["text"], *[["a red box"]] * rows])
    command = [
        "bash",
        "-c",
        'ulimit -f 4; "$@"',
        "",
        sys.executable,
        "-m",
        "jaxprompt",
        "predict",
        source,
        "--model",
        saved,
    ]
    environment = os.environ | {"TMPDIR": str(scratch), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        [*command, "--no-verbose", "--out", scratch / "out.xlsx"], env=environment, capture_output=True, text=True
    )
    assert re.fullmatch(r"jaxprompt: .*out.xlsx was not written: .*File too large\n", done.stderr)
    assert not list(scratch.iterdir())
