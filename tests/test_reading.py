import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from jaxprompt import JaxpromptError
from jaxprompt.data import Dataset, limits, read
from jaxprompt.data.schema.tagged import Tagged

ROWS = [
    ["A fun ride, with a “café” scene; très bon", "007"],
    ["NA", "NA"],
    ['She said "no" | twice @home', "007"],
    ["null", "null"],
    ["It broke on the first day", "NA"],
    ["Nothing to add, really", "null"],
]
HEADER = ["text", "label"]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))


def delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def rows_of(source, fields=None, labelled=True, columns=None, **options):
    data = Dataset(read(source, **options), fields, labelled=labelled, columns=columns)
    return [[*item.fields.values(), *([item.label] if labelled else [])] for item in data]


@pytest.fixture
def file(tmp_path):
    def file(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return file


CLEAN = delimited([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVED_AS = {
    "clean": CLEAN,
    **{f"separator {mark!r}": delimited([HEADER, *ROWS], delimiter=mark) for mark in ";|@\t"},
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "cp1252", "utf-16")},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "all quoted": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "empty rows": delimited([[], HEADER, ["", ""], *ROWS[:2], [], [" "], *ROWS[2:], ["", ""]]),
    "title": "Reviews\n\n" + CLEAN,
    "title that is a column's name": "Text\n" + CLEAN,
    "padded title": "Reviews of March,\n,\n" + CLEAN,
    "title with a comma": "Reviews, March 2026\nExported by,the shop\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "letter case": delimited([[" TEXT", "Label "], *ROWS]),
    "unknown names": delimited([["Meinung", "Urteil"], *ROWS]),
    "no header": delimited(ROWS),
    "no header, label first": delimited(row[::-1] for row in ROWS),
    "no header, tabs": delimited(ROWS, delimiter="\t"),
    "bare quotes": "".join("\t".join(row) + "\n" for row in [HEADER, *ROWS]),
    "index column": delimited([["", *HEADER], *([at, *row] for at, row in enumerate(ROWS))]),
    "trailing separators": delimited([*row, "", ""] for row in [HEADER, *ROWS]),
    "header repeated": delimited([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "unknown names under a known title": "Review\n" + delimited([["feedback", "verdict"], *ROWS]),
    "a label as a column's name": delimited([["text", "null"], *ROWS]),
    "a number as a column's name": delimited([[*HEADER, 2026], *([*row, 5] for row in ROWS)]),
    "pandas' numbered columns": pd.DataFrame(ROWS).to_csv(index=False),
    "JSON lists": json.dumps([HEADER, *ROWS]),
    "JSON with a list of columns": json.dumps({"columns": HEADER, "data": RECORDS}),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    "JSON list": json.dumps(RECORDS),
    "JSON indented": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "JSON columns": json.dumps({"text": TEXTS, "label": LABELS}),
    **{f"JSON {orient}": pd.DataFrame(RECORDS).to_json(orient=orient) for orient in ("columns", "split", "index")},
    "Parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", ["data.csv", "data"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them(file, way, name):
    assert rows_of(file(SAVED_AS[way], name)) == ROWS


def test_python_objects():
    import datasets
    import pyarrow as pa

    frame = pd.DataFrame(RECORDS, index=range(6, 0, -1))
    sources = [RECORDS, iter(RECORDS), ROWS, np.array(ROWS), frame, pd.DataFrame(ROWS), frame.to_dict("list")]
    for source in [
        *sources,
        frame.to_records(index=False),
        pa.Table.from_pylist(RECORDS),
        datasets.Dataset.from_list(RECORDS),
    ]:
        assert rows_of(source) == ROWS
    for source in [
        TEXTS,
        tuple(TEXTS),
        np.array(TEXTS),
        np.array(TEXTS)[:, None],
        frame["text"],
        datasets.Dataset.from_list(RECORDS)["text"],
    ]:
        assert rows_of(source, labelled=False) == [[text] for text in TEXTS]
    assert rows_of(datasets.Dataset.from_list(RECORDS).class_encode_column("label")) == ROWS
    assert rows_of(pd.Series(["a", pd.NA], dtype="string"), labelled=False) == [["a"], [""]]


def test_tfds_labels_come_by_name(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    class TinyReviews(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=["null", "007", "NA"])}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, dl_manager):
            return {
                "train": self._generate_examples(RECORDS),
                "test": self._generate_examples([{"text": "a", "label": -1}]),
            }

        def _generate_examples(self, records):
            yield from enumerate(records)

    assert rows_of("tfds:tiny_reviews") == ROWS
    assert rows_of("tfds:tiny_reviews@train[:2]") == ROWS[:2]
    with pytest.raises(JaxpromptError, match="the label is missing in every row"):
        rows_of("tfds:tiny_reviews", split="test")
    with pytest.raises(JaxpromptError, match="Did you mean 'train'"):
        rows_of("tfds:tiny_reviews@trian")


def test_workbooks(tmp_path):
    book, path = Workbook(), tmp_path / "book.xlsx"
    for row in [["Reviews"], [], ["Text", "Label", "Note"], *ROWS, [], ["=1+1", 5]]:
        book.active.append(row)
    book.create_sheet("empty")
    book.create_sheet("Read me", 0).append(["Collected in March"])
    book.save(path)
    assert rows_of(path) == [*ROWS, ["=1+1", 5]]
    for row in [HEADER, ["other", "x"]]:
        book["empty"].append(row)
    book.save(path)
    with pytest.raises(JaxpromptError, match=r"several sheets.*--sheet"):
        read(path)
    assert rows_of(path, sheet="empty") == [["other", "x"]]


def test_a_formula_gives_its_saved_result(tmp_path):
    import xlsxwriter

    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", "plain"])
        sheet.write_formula(2, 0, '=A2&"er"', value="plainer")
    assert rows_of(tmp_path / "book.xlsx", labelled=False) == [["plain"], ["plainer"]]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.text("ab ,;|@\t\"\n\\é'", min_size=1, max_size=12).filter(str.strip), min_size=2, max_size=8),
    st.sampled_from(",;|@\t"),
)
def test_whatever_csv_writes_is_read_back(tmp_path_factory, texts, separator):
    # A quoted cell holding both its separator and a line break can be the same bytes as two rows with bare quotes.
    assume(separator in ",;" or not any(separator in text and "\n" in text for text in texts))
    rows = [[text, "xy"[at % 2]] for at, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    path.write_text(delimited([HEADER, *rows], delimiter=separator), encoding="utf-8")
    assert rows_of(path) == rows


def test_bare_quotes_far_down_swallow_nothing(file):
    rows = [[f"plain text {at}", "a"] for at in range(3000)] + [
        ['"Opened here', "b"],
        ['closed there"', "a"],
        ['"Whole"', "b"],
    ]
    assert rows_of(file("".join("\t".join(row) + "\n" for row in [HEADER, *rows]), "data.tsv")) == rows


def test_an_accent_far_down_decides_the_encoding(file):
    rows = [["plain text " * 100, "a"]] * 1200 + [["un café très agréable", "b"]]
    assert rows_of(file(delimited([HEADER, *rows]).encode("cp1252")))[-1] == rows[-1]


@pytest.mark.parametrize(
    "lines",
    [
        ["good, but long", "bad, and dull", "fine, I think"],
        ["@ann hello there", "@bob good day", "thanks @cy for that"],
        ["I paid $1,000 for this"],
        ["We sold 2,400 of them", "It costs 1,000", "Some 12,500 came", "Over 3,000 were lost"],
        ["try jo@example.org", "ask al@example.org first", "or else cy@example.org"],
        ['"Quoted" at the start', "a;b", "x|y|z", " ", "NA"],
        ["great", "a longer text than the first", "and another one just like it"],
    ],
)
def test_one_text_a_line(file, lines):
    expected = [[line] for line in lines]
    assert rows_of(file("\n".join(lines), "texts.txt"), labelled=False) == expected
    assert rows_of(file("\n".join(["text", *lines]), "texts.csv"), labelled=False) == expected
    assert rows_of(file(delimited([["Text"], *expected]), "quoted.csv"), labelled=False) == expected


def test_a_first_row_of_data_is_never_taken_for_a_header(file):
    rows = [
        ["where is my parcel", "question"],
        ["thanks a lot", "comment"],
        ["is it red", "question"],
        ["I like it", "comment"],
    ]
    assert rows_of(file(delimited(rows))) == rows
    blank_first = [[" ", "question"], *rows]
    assert rows_of(file(delimited(row[::-1] for row in blank_first))) == blank_first


def test_an_unclear_header_is_settled_by_the_user(file):
    path = file(delimited([["What did you think of it?", "Verdict"], *ROWS]))
    with pytest.raises(JaxpromptError, match="--header or --no-header"):
        read(path)
    assert rows_of(path, header=True) == ROWS
    assert len(rows_of(path, header=False)) == len(ROWS) + 1


def test_unclear_columns_show_the_cure(file):
    path = file(
        delimited(
            [
                ["Title", "Full story", "Mood", "Shop"],
                *([f"on day {at}", *row, "xy"[at % 2]] for at, row in enumerate(ROWS)),
            ]
        )
    )
    with pytest.raises(
        JaxpromptError, match=r"(?s)Title.*Full story.*--columns 'text=Full story'.*'text=Title,Full story'"
    ):
        rows_of(path)
    with pytest.raises(JaxpromptError, match=r"(?s)the label.*Mood.*Shop.*--columns label=\w+ 'text=Full story'"):
        rows_of(path, columns={"text": "full story"})
    assert rows_of(path, columns={"text": 2, "label": "-2"}) == ROWS
    assert (
        Dataset(read(path), labelled=True, remembered={"text": "Full story", "label": "Mood"})
        .describe()
        .endswith("6 rows; text = 'Full story', label = 'Mood'")
    )


def test_ragged_rows_are_read_only_from_the_end(file):
    path = file("text\tlabel\none text\tx\ta\nanother\tb\n", "data.tsv")
    with pytest.raises(JaxpromptError, match=r"row 2: it has 3 cells.*--columns label=-1"):
        rows_of(path)
    assert rows_of(path, columns={"label": -1}) == [["one text", "a"], ["another", "b"]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        ("\n \n", "a.jsonl", "is empty"),
        ("text,label\n", "a.csv", "has no rows"),
        ("text,label\na,\n\nb, \n", "a.csv", "the label is missing in every row"),
        (
            'id,text,label\n1,"Too big,no\n2,Fine,yes\n3,Only 7",no\n4,Good,yes\n',
            "a.csv",
            r'row 2: its quote \("\) could',
        ),
        ('text;label\nGood;yes\n"Too big;no\nOnly 7";yes\n', "a.csv", "row 3: its quote"),
        ('id,text\nT-8,Good\nT-9,"Too big\nT-10,Only 7"\n', "a.csv", "row 3: its quote"),
        ('text\n"Too big\nOnly 7"\nGood\n', "a.csv", "row 2: its quote"),
        ("ticket,label\nT-1,x\nT-2,y\nT-3,x\n", "a.csv", "which column holds the text, since none has words"),
        ("text,label\na,x\nb, c,y\n", "a.csv", "row 3: it has 3 cells"),
        ("text,label\na,x\nsplit\nhere,y\n", "a.csv", "row 3: it has 1 cells"),
        ('text,label\n"a, b",x\n"never closed,y\nc,x\n', "a.csv", "row 3: a quote is not closed"),
        ("Report,\n0,a good day\n1,a bad day\n0,so it goes\n", "a.csv", "first row .* is a title"),
        ("n/a,one more fine day for us\n0,a good day\n1,a bad day\n", "a.csv", "--header or --no-header"),
        ("text,label\n,x\n,y\n", "a.csv", "'text' is blank in every row"),
        ("label\nx\ny\n", "a.csv", "too few columns"),
        ("text,label,\na,x,y\nb,y,x\n", "a.csv", "row 2: it has 3 cells.*Name every column"),
        (
            "Survey results, March\n" + delimited([["feedback", "verdict"], *ROWS]),
            "a.csv",
            "rows 1 and 2 could each be",
        ),
        ("Well, it was great fun\nHonestly, I hated it\n", "a.csv", "punctuation or a separator"),
        ('text|label\n"Great start|a\nso so|b\nit is 6"|b\nfine|a\n', "a.csv", "row 2: its quote.*could be text"),
        ('text\tlabel\n"Great start\ta\nit is 6"\tb\nfine\ta\tx\n', "a.tsv", "row 4: it has 3 cells"),
        (pd.DataFrame({"text": TEXTS}).to_csv(), "a.csv", "unclear which column is the label"),
        ('[{"text": "a", "label": true}, {"text": "b", "label": 1}]', "a.json", "row 2: the labels mix"),
        ("text,label,Label\na,x,y\n", "a.csv", "unclear which column is the label"),
        ('{"text": "a", "label": 1}\n{"text": "b", \n', "a.jsonl", "row 2: this is not valid JSON"),
        ('{"text": "a", "label": 1}\n{"txt": "b", "label": 0}\n', "a.jsonl", "row 2: there is no 'text'"),
        ('{"text": "a", "label": [1, 2]}', "a.jsonl", "row 1: a label is one name"),
        ('{"text": "a", "label": 1}\n"b"\n', "a.jsonl", "row 2: this is a single value"),
        ("[" * 100_000, "a.json", "nested too deeply"),
        ("text,label\na,x\n".encode("utf-16-le"), "a.csv", "--encoding"),
        (SAVED_AS["Parquet"][:-20], "a.parquet", "not a whole Parquet file"),
        (b"PK\x03\x04junk", "a.xlsx", "not a whole xlsx file"),
        (b"\xd0\xcf\x11\xe0junk", "a.xls", "Save it as .xlsx"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_faults_name_the_file_and_the_cause(file, content, name, message):
    with pytest.raises(JaxpromptError, match=f"{name}.*{message}"):
        rows_of(file(content, name))


def test_a_missing_file_suggests_its_neighbour(file):
    with pytest.raises(JaxpromptError, match=r"Did you mean 'data\.csv'"):
        read(file(CLEAN).with_name("dta.csv"))


def test_limits(file):
    assert rows_of(file(delimited([HEADER, ["big, " * 400_000, "a"]]))) == [["big, " * 400_000, "a"]]
    with pytest.raises(JaxpromptError, match=r"row 2.*over the limit"):
        rows_of(file("text,label\n" + "a" * (limits.CELL_CHARACTERS + 1) + ",x\n"))
    with pytest.raises(JaxpromptError, match="more than 2,000 different labels"):
        rows_of([{"text": "a", "label": at} for at in range(3000)])


def test_a_cell_that_spells_a_known_name_hides_no_rows(file):
    answers = ["It was a fine day", "Content", "I would not go again", "Quality", "We all liked the food"]
    expected = [[answer] for answer in answers]
    assert rows_of(file("\n".join(answers), "a.txt"), labelled=False) == expected
    assert rows_of(file("\n".join(["feedback", *answers])), labelled=False, header=True) == expected
    assert rows_of(file("\n".join(["My survey", "", "text", *answers])), labelled=False) == expected
    numbered = delimited([["ref", "answer"], *([f"R{at}", answer] for at, answer in enumerate(answers))])
    assert rows_of(file(numbered), labelled=False, header=True) == expected


def test_pairs_from_python_go_by_position():
    pairs = [("A man sleeps here", "Yes"), ("A dog barks there", "Yes")]
    assert rows_of(pairs, labelled=False) == list(map(list, pairs))
    longer = [(first, f"It is so {at}") for at, (first, _) in enumerate(pairs)]
    for rows, labelled in ((longer, False), ([(*pair, at) for at, pair in enumerate(longer)], True)):
        first = next(iter(Dataset(read(rows), ["text_pair", "text"], labelled=labelled)))
        assert first.fields == {"text": "A man sleeps here", "text_pair": "It is so 0"}


def test_a_lone_json_record_is_not_searched_for_tables(file):
    path = file('{"text": "ACME hired Bob", "entities": [{"text": "ACME"}, {"text": "Bob"}]}', "a.jsonl")
    assert rows_of(path, labelled=False) == [["ACME hired Bob"]]


def test_a_large_utf16_file_with_emoji(file):
    rows = [[f"a really really nice one {at} 😊", "ham"] for at in range(20_000)]
    assert rows_of(file(delimited([HEADER, *rows]).encode("utf-16"))) == rows


SENTENCES = {
    "cp1250": ["Příliš drahé, ale výborné jídlo", "Děkuji, všechno přišlo včas", "Čekám už třetí týden"],
    "cp1251": ["Посылка пришла вовремя", "Очень плохое качество товара", "Спасибо за быструю доставку"],
    "cp1252": ["Schöne Grüße aus Köln", "Très déçu par la qualité", "It’s a “fine” café"],
    "cp1254": ["Kargo çok hızlı geldi", "Ürün beklediğim gibi değil", "Teşekkürler, çok beğendim"],
    "mac_roman": ["It’s here – at last", "A “bargain”, they said", "I didn’t get it…"],
    "gbk": ["这个包裹很快就到了", "质量太差了，我很失望", "谢谢你们的服务"],
    "shift_jis": ["荷物はすぐに届きました", "品質がとても悪いです", "ありがとうございました"],
    "cp949": ["배송이 정말 빨랐어요", "품질이 너무 나빠요", "감사합니다 잘 쓸게요"],
    "utf-16": ["Καλημέρα 😊", "plain", "très bon"],
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_encodings_are_detected(file, encoding):
    rows = [[text, label] for text, label in zip(SENTENCES[encoding], "xyx", strict=True)]
    assert rows_of(file(delimited([HEADER, *rows]).encode(encoding))) == rows


def test_the_encoding_and_the_delimiter_can_be_given(file):
    path = file("text:label\nonly £5, sadly:x\n".encode("cp850"))
    assert rows_of(path, encoding="cp850", delimiter=":") == [["only £5, sadly", "x"]]
    assert rows_of(file('"a,1\nb",2\n'), labelled=False, delimiter="none") == [['"a,1'], ['b",2']]
    assert rows_of(file("\ufefftext\tlabel\na\tx\n"), encoding="utf-8", delimiter="tab") == [["a", "x"]]
    with pytest.raises(JaxpromptError, match="cannot be read as 'klingon'"):
        read(path, encoding="klingon")


def test_real_cells_of_several_lines_are_read(file):
    rows = [["Hello,\nmy parcel is late", "x"], ["Dear team, hello\nthanks", "y"], ["fine", "x"]]
    assert rows_of(file(delimited([HEADER, *rows]))) == rows
    texts = [["Hello,\nMy parcel is late.\nThanks"], ["Fine"]]
    assert rows_of(file(delimited([["text"], *texts])), labelled=False) == texts


def test_blank_labels_are_counted_and_set_apart(file):
    data = Dataset(read(file("text,label\na,x\nb,\nc,y\nd, \n")), labelled=True)
    assert [item.number for item in data] == [2, 4]
    assert data.unlabelled_rows() == [{"text": "b"}, {"text": "d"}]
    assert "2 rows, and 2 more with a blank label" in data.describe()


@pytest.mark.parametrize("given", ["subject, BODY", ["Subject", "Body"], "1,2"])
def test_columns_are_joined_and_remembered(file, given):
    path = file("Subject,Body,Topic\nLate parcel,It never came,x\n,Wrong size,y\n")
    data = Dataset(read(path), labelled=True, columns={"text": given})
    expected = [{"text": "Late parcel It never came"}, {"text": "Wrong size"}]
    assert [item.fields for item in data] == expected
    assert [item.fields for item in Dataset(read(path), ["text"], remembered=data.column_names())] == expected


def test_labels_that_look_alike_are_one_class():
    labels = ["cafe\u0301", "café", "the\u200b end", "the\u00a0end", "the end"]
    assert Dataset(read(["a"] * 5), labels=labels).classes() == ["café", "the end"]


@pytest.mark.parametrize(
    "lines",
    [
        "1\tJo\tB-PER\n2\tLi\tI-PER\n3\tin\tO\n4\tOslo\tB-LOC",
        "#\thttp://example.org\t[2020]\n1\tJo\tB-PER\tO\n2\tLi\tI-PER\tB-LOC\n3\tin\tO\tO\n4\tOslo\tB-LOC\tO",
        "# id = 7\nJo B_PER\nLi I_PER\nin o\nOslo B_LOC",
        "Jo PER-B\nLi PER-I\nin O\nOslo LOC-B",
        "Jo NNP B-NP B-PER\nLi NNP I-NP I-PER\nin IN B-PP O\nOslo NNP B-NP B-LOC",
        "Jo B\nLi I\nin O\nOslo B",
    ],
)
def test_conll_layouts(file, lines):
    (item,) = Tagged(read(file(lines + "\n", "a.txt"), annotated=True), labelled=True)
    kinds = ("PER", "LOC") if "PER" in lines else ("entity", "entity")
    assert (item.fields["text"], item.label) == ("Jo Li in Oslo", ((0, 5, kinds[0]), (9, 13, kinds[1])))
