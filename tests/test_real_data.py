"""Every real classification file, as published and saved again in other ways, against a plain reading of it.

By default one k-shot split of each task stands for the five. JAXPROMPT_THOROUGH=1 reads them all.
"""

import csv
import io
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from conftest import THOROUGH

from jaxprompt import JaxpromptError
from jaxprompt.data import Dataset, read

ROOT = Path(os.environ.get("JAXPROMPT_DATA", "no data"))
NLI = (["sentence1", "sentence2"], "gold_label")
# The text columns and the label column: names, or positions where there is no header.
TASKS = {
    **dict.fromkeys(["sst-5", "mr", "cr", "mpqa", "subj", "trec"], ([1], 0)),
    **dict.fromkeys(["SST-2", "yahoo"], (["sentence"], "label")),
    **dict.fromkeys(["superglue-CB", "superglue-RTE"], (["premise", "hypothesis"], "label")),
    "superglue-BoolQ": (["passage", "question"], "label"),
    "CoLA": ([3], 1),
    "MRPC": (["#1 String", "#2 String"], "Quality"),
    "RTE": (["sentence1", "sentence2"], "label"),
    "QNLI": (["question", "sentence"], "label"),
    "QQP": (["question1", "question2"], "is_duplicate"),
    "MNLI": NLI,
    "SNLI": NLI,
    "banking77": (["text"], "category"),
}
# What the user must say, because the files are ambiguous.
NEEDED = {"CoLA": {"label": 2}}
FILES = [
    str(path.relative_to(ROOT))
    for task in TASKS
    for path in sorted((ROOT / task).rglob("*"))
    if path.suffix in (".csv", ".tsv", ".jsonl")
    and (THOROUGH or not path.parent.name.startswith("16-") or path.parent.name == "16-13")
]


def plain_reading(path, task):
    """The header, or None, and the rows."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            records = [json.loads(line) for line in file]
            return list(records[0]), [[record[key] for key in records[0]] for record in records]
        if path.suffix == ".tsv" and task not in ("yahoo", "QQP"):  # these two quote as CSV does
            rows = [line.rstrip("\r\n").split("\t") for line in file]
        else:
            rows = list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    return (None, rows) if isinstance(TASKS[task][1], int) else (rows[0], rows[1:])


def expected_rows(header, rows, task):
    texts, label = TASKS[task]
    places = [header.index(name) if header else name for name in [*texts, label]]
    return [[row[-1 if task == "SNLI" and at == places[-1] else at] for at in places] for row in rows]


def comparable(rows):
    return [[*(text.strip() for text in row[:-1]), str(row[-1])] for row in rows]


def jaxprompt_reading(path, columns):
    return comparable(
        [*item.fields.values(), item.label] for item in Dataset(read(path), labelled=True, columns=columns)
    )


def resaved(header, rows):
    def text(rows, **dialect):
        buffer = io.StringIO()
        csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
        return buffer.getvalue()

    top = [header] if header else []
    clean = text(top + rows)
    for number, mark in enumerate(",;|@\t"):
        yield f"separator{number}.csv", text(top + rows, delimiter=mark).encode()
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        if clean.encode(encoding, "ignore").decode(encoding) == clean:
            yield f"{encoding}.csv", clean.encode(encoding)
    yield "crlf.csv", text(top + rows, lineterminator="\r\n").encode()
    yield "empty-rows.csv", text([[], *top, *rows[:3], [""] * len(rows[0]), [], *rows[3:], []]).encode()
    yield "title.csv", ("Export of March\n\n" + clean).encode()
    yield "no-extension", clean.encode()
    if header:
        yield "upper.csv", text([[name.upper() for name in header], *rows]).encode()
        yield "no-header.csv", text(rows).encode()
        records = [dict(zip(header, row, strict=False)) for row in rows]
        if all(len(row) == len(header) for row in rows):
            yield "records.json", json.dumps(records).encode()
            pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
            yield "table.parquet", buffer.getvalue()
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"strings_to_formulas": False, "strings_to_urls": False}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(top + rows):
            sheet.write_row(number, 0, row)
    yield "book.xlsx", buffer.getvalue()


def test_there_are_files(data_folder):
    assert {name.split("/")[0] for name in FILES} == set(TASKS)


@pytest.mark.parametrize("name", FILES)
def test_same_rows_or_a_message(name, tmp_path, record_property):
    task = name.split("/")[0]
    header, rows = plain_reading(ROOT / name, task)
    ragged = any(len(row) != len(header or rows[0]) for row in rows)
    columns = {"label": -1} if ragged else NEEDED.get(task)
    if ragged:
        with pytest.raises(JaxpromptError, match="--columns label=-1"):
            jaxprompt_reading(ROOT / name, None)
    assert jaxprompt_reading(ROOT / name, columns) == comparable(expected_rows(header, rows, task))

    rows = rows[:: len(rows) // 150 + 1]
    for way, content in resaved(header, rows):
        (tmp_path / way).write_bytes(content)
        try:
            found = jaxprompt_reading(tmp_path / way, columns)
        except JaxpromptError as error:
            # With no header, a title looks like a broken row, and a wide table does not say what is what.
            assert way == "no-header.csv" or (way == "title.csv" and not header), f"{way}: {error}"
            record_property("refused", way)
        else:
            assert found == comparable(expected_rows(header, rows, task)), way
            record_property("same", way)


def test_tweets_one_a_line(data_folder):
    for path in (data_folder / "tweeteval-emotion").glob("*_text.txt"):
        lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        assert [item.fields["text"] for item in Dataset(read(path))] == [own.removeprefix("\ufeff") for own in lines]
