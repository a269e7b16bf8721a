import csv
import hashlib
import io
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from conftest import write_csv
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprompt import JaxpromptError
from jaxprompt.data import Table, load_split
from jaxprompt.data.benchmarks import corpora
from jaxprompt.data.benchmarks.corpora import PresetCorpus
from jaxprompt.data.benchmarks.presets import PRESETS, find_preset
from jaxprompt.data.benchmarks.splits import SPLIT_SEEDS, draw_split
from jaxprompt.data.table import Record
from jaxprompt.prompts.template import parse_template

TEST_ROWS = {"sst2": 872, "sst5": 2210, "mr": 2000, "cr": 2000, "mpqa": 2000, "subj": 2000, "trec": 500, "cola": 1043}
TEST_ROWS |= {"mnli": 9815, "mnli-mm": 3912, "snli": 9842, "qnli": 5463, "rte": 277, "mrpc": 408, "qqp": 4000}


@pytest.mark.parametrize("task", ["sst5", "mr", "cr", "subj", "trec"])
def test_drawn_splits_have_lm_bffs_checksums(task, data_folder):
    published = dict(line.split()[::-1] for line in (data_folder / "lmbff-prompts/k-shot.md5").read_text().splitlines())
    pool = PresetCorpus(PRESETS[task]).pool
    for seed in SPLIT_SEEDS:
        for part, places in draw_split([record.cells[-1] for record in pool.records], 16, seed)._asdict().items():
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
                pool.records[at].cells[::-1] for at in places
            )
            expected = published[f"{PRESETS[task].folder}/16-{seed}/{part}.csv"]
            assert hashlib.md5(text.getvalue().encode()).hexdigest() == expected


@pytest.mark.parametrize("task", PRESETS)
def test_every_preset_reads_its_files(task, data_folder):
    preset, corpus = PRESETS[task], PresetCorpus(PRESETS[task])
    assert parse_template(preset.template).require_mask().fields == preset.fields
    for shots in (16, 4):
        for rows in corpus.split(shots, 21):
            assert Counter(record.cells[-1] for record in rows.records) == dict.fromkeys(preset.words, shots)
    assert len(corpus.test.records) == TEST_ROWS[task]
    assert {record.cells[-1] for record in corpus.test.records} == set(preset.words)
    assert (corpus.test.name in corpus.stand_ins) == (task in ("qqp", "mnli-mm"))
    views = [parse_template(view) for seed in SPLIT_SEEDS for view in corpus.searched_views(seed)]
    assert len(views) == 100
    assert {(view.fields, view.masks) for view in views} == {(preset.fields, 1)}


def test_lm_bffs_template_notation():
    assert corpora._from_lmbff("*cls*_So_{it}*mask*.*+sent_0**sep+*") == " So {{it}}{mask}. {text}"
    assert (
        corpora._from_lmbff("*cls**sent-_0*?*mask*,*+sentl_1**sep+*")
        == "{text|drop_last}?{mask}, {text_pair|lower_first}"
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abc"), max_size=40), st.sampled_from([1, 2, "all"]), st.integers(0, 2**32 - 1))
def test_train_and_dev_are_apart_and_hold_every_class(extra, shots, seed):
    labels = [*"abc" * 4, *extra]
    train, dev = draw_split(labels, shots, seed)
    assert len({*train, *dev}) == len(train) + len(dev) == (len(labels) if shots == "all" else 6 * shots)
    assert {labels[at] for at in train} == {labels[at] for at in dev} == set("abc")


def test_a_small_class_is_an_error():
    with pytest.raises(JaxpromptError, match="'b' has 3 rows, and shots=2 needs 4"):
        draw_split([*"aaaabbb"], 2, 0)


def test_held_out_rows_are_in_no_split(data_folder):
    corpus = PresetCorpus(PRESETS["trec"])
    held = {record.cells[0] for record in corpus.held_out(corpus.split(16, 7), 16, 3000).records}
    used = {record.cells[0] for seed in (7, *SPLIT_SEEDS) for rows in corpus.split(16, seed) for record in rows.records}
    assert len(held) > 2900
    assert held.isdisjoint(used)


def test_tfds_labels_are_matched_by_name(monkeypatch):
    names = ["DESC", "ENTY", "ABBR", "HUM", "NUM", "LOC", None] * 2
    records = [Record(at, [name, "fine", f"a {name} question"]) for at, name in enumerate(names, 1)]
    monkeypatch.delenv("JAXPROMPT_DATA", raising=False)
    monkeypatch.setattr(
        corpora, "read", lambda name: Table(name, ["label-coarse", "label-fine", "text"], records.__iter__)
    )
    train, _, test = load_split("TREC", shots=1)
    assert (train.name, test.name) == ("tfds:trec@train", "tfds:trec@test")
    assert {("a LOC question", "4"), ("a NUM question", "5")} < {record.cells for record in train.records()}
    assert len(list(test.records())) == 12


def test_tfds_prepares_glue_and_trec_in_a_fresh_process_without_tensorflow(tmp_path):
    pytest.importorskip("tensorflow_datasets")
    script = """
import json, tfds_mirror
tfds_mirror.mirror(tfds_mirror.small_files())
from jaxprompt.data import load_split
print(json.dumps([[list(row.cells) for row in load_split(task, 1).test.records()] for task in ("sst2", "trec")]))
"""
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path), "JAXPROMPT_DATA": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    reviews, questions = json.loads(done.stdout.splitlines()[-1])
    assert sorted(reviews) == [[f"dev café review {at}", str(at % 2)] for at in range(8)]
    assert {("question 0 on LOC ?", "4"), ("question 0 on NUM ?", "5")} < set(map(tuple, questions))


def test_glues_names_are_tfdss():
    glue = pytest.importorskip("tensorflow_datasets.text.glue")
    configs = {f"glue/{config.name}": config for config in glue.Glue.BUILDER_CONFIGS}
    theirs = [
        (preset.tfds, configs[preset.tfds.name])
        for preset in PRESETS.values()
        if preset.tfds and "/" in preset.tfds.name
    ]
    assert len(theirs) == 8
    for tfds, config in theirs:
        assert (set(tfds.classes), list(tfds.columns[:-1])) == (set(config.label_classes), list(config.text_features))


def test_missing_data_says_where_to_get_it(monkeypatch, tmp_path):
    def offline(name):
        raise JaxpromptError("no network")

    monkeypatch.setenv("JAXPROMPT_DATA", str(tmp_path))
    with pytest.raises(JaxpromptError, match=r"TFDS does not have it.*JAXPROMPT_DATA.*princeton-nlp/LM-BFF"):
        load_split("mr")
    (tmp_path / "mr").mkdir()
    write_csv(tmp_path / "mr/train.csv", [[at % 2, f"review {at}"] for at in range(8)])
    with pytest.raises(JaxpromptError, match=r"JAXPROMPT_DATA.*mr/test.csv"):
        load_split("mr", shots=2)
    monkeypatch.setattr(corpora, "read", offline)
    with pytest.raises(JaxpromptError, match=r"JAXPROMPT_DATA.*RTE/.*no network"):
        load_split("rte")
    with pytest.raises(JaxpromptError, match="Did you mean 'trec'"):
        find_preset("trek")
