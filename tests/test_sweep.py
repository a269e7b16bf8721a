import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from conftest import FIXTURES, TEMPLATE, TINY, WORDS, on_two_hosts, write_csv
from etils.epath import backend

from jaxprompt import JaxpromptError, PromptClassifier, sweep
from jaxprompt.data.benchmarks.splits import draw_split
from jaxprompt.engine import hardware
from jaxprompt.engine.training.step import training_steps
from jaxprompt.strategies import training
from jaxprompt.sweep.grid import read_grid

ROWS = [
    {"text": f"{('red', 'blue')[at % 2]} {'and the box ' * (at % 7)}{at}", "label": list(WORDS)[at % 2]}
    for at in range(60)
]
FILE = f"""
model = "{TINY}"
template = "{TEMPLATE}"
words = {{ negative = "terrible", positive = "great" }}
precision = "float32"
shots = 4
steps = 10
train_layers = 1
split_seeds = [13, 21]

[tune]
learning_rate = [1e-4, 1e-2]

[tasks.colours]
train = "train.csv"
test = "test.csv"
"""
OUTCOME = ["trial", "dev_score", "test_score", "kept_step", "last_loss", "selected"]
SHIPPED = sorted((Path(__file__).parents[1] / "experiments").rglob("*.toml"))


def config(**changes):
    options = {"model": TINY, "template": TEMPLATE, "words": WORDS, "precision": "float32", "train_layers": 1}
    grid = {"shots": 4, "steps": 10, "split_seeds": [13, 21], "tune": {"learning_rate": [1e-4, 1e-2]}}
    return options | grid | {"tasks": {"colours": {"train": ROWS[:40], "test": ROWS[40:]}}} | changes


@pytest.fixture
def sweep_file(tmp_path):
    for name, rows in (("train", ROWS[:40]), ("test", ROWS[40:])):
        write_csv(tmp_path / f"{name}.csv", [["text", "label"], *(row.values() for row in rows)])
    (path := tmp_path / "sweep.toml").write_text(FILE)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, sweep.run(config(), folder, verbose=False)


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "runs"))


@pytest.fixture
def trained(monkeypatch):
    """The number of trials in each batch that is trained."""
    batches, train_together = [], training.train_together

    def counting(network, trials, *arguments, **options):
        batches.append(len(trials))
        return train_together(network, trials, *arguments, **options)

    monkeypatch.setattr(training, "train_together", counting)
    return batches


def assert_alike(found, expected):
    pd.testing.assert_frame_equal(found[OUTCOME], expected[OUTCOME], atol=1e-3)


def test_a_trial_is_the_classifiers_own_fit(finished):
    line = finished[1].iloc[3]
    train, dev = ([ROWS[at] for at in places] for places in draw_split([row["label"] for row in ROWS[:40]], 4, 21))
    options = {key: config()[key] for key in ("model", "template", "words", "precision", "train_layers", "steps")}
    classifier = PromptClassifier(**options, learning_rate=1e-2, verbose=False).fit(train, dev=dev)
    assert (line.split_seed, line.learning_rate, line.kept_step) == (21, 1e-2, classifier.history_.kept_step)
    assert line.last_loss == pytest.approx(classifier.history_.losses[-1], abs=1e-3)
    assert line.test_score == classifier.evaluate(ROWS[40:])["accuracy"]


def test_results_hold_each_trial_with_its_configuration(finished):
    folder, table = finished
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    assert [line["trial"] for line in lines] == list(table.trial) == list(sweep.load(folder).trial)
    assert {path.stem for path in (folder / "trials").iterdir()} == set(table.trial)
    assert lines[1]["config"]["recipe"].items() > {"learning_rate": 1e-2, "steps": 10, "batch_size": 8}.items()
    assert lines[1]["config"]["data"]["train"]["rows"] == 8
    assert {"jax", "jaxprompt", "flax"} < lines[1]["versions"].keys()
    assert table.groupby("split_seed").selected.sum().tolist() == [1, 1]


def test_five_splits_by_three_rates_compile_one_step(tmp_path):
    compiled = training_steps._cache_size()
    grid = {"split_seeds": [13, 21, 42, 87, 100], "tune": {"learning_rate": [1e-4, 1e-3, 1e-2]}}
    table = sweep.run(config(**grid, batch_size=5, steps=4), tmp_path, verbose=False)
    assert list(table.status) == ["done"] * 15
    assert training_steps._cache_size() == compiled + 1


def test_trials_side_by_side_and_on_several_devices(finished, tmp_path, all_devices, trained):
    assert_alike(sweep.run(config(), tmp_path, devices=2, together=2, verbose=False), finished[1])
    assert trained == [2, 2]


def test_a_trial_that_needs_every_device(finished, tmp_path, all_devices):
    table = sweep.run(config(shard=True, split_seeds=[13]), tmp_path, devices=2, checkpoint_seconds=0, verbose=False)
    assert_alike(table, finished[1][:2])


def test_a_rerun_runs_only_what_changed(folder, finished, trained, sweep_file):
    assert_alike(sweep.run(sweep_file, folder, verbose=False), finished[1])
    assert trained == []
    wider = sweep.run(config(tune={"learning_rate": [1e-2, 1e-3]}), folder, verbose=False)
    assert len(trained) == 2
    assert list(sweep.load(folder / "results.jsonl").learning_rate) == [1e-2, 1e-3] * 2 == list(wider.learning_rate)
    assert len(list((folder / "trials").iterdir())) == 6


def test_no_change_reuses_a_stale_result(folder, backbone_copy):
    def done(**changes):
        return list(sweep.run(config(**changes), folder, dry_run=True).status).count("done")

    assert done(model=backbone_copy) == 4
    with (backbone_copy / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\1")
    relabelled = [ROWS[40] | {"label": "positive"}, *ROWS[41:]]
    for changes in (
        {"model": backbone_copy},
        {"tasks": {"colours": {"train": ROWS[:40], "test": relabelled}}},
        {"tasks": {"colours": {"train": ROWS[1:40], "test": ROWS[40:]}}},
        {"template": "{text} It is {mask}."},
        {"words": WORDS | {"positive": "good"}},
        {"steps": 11},
        {"seed": 1},
        {"max_length": 20},
        {"precision": "bfloat16"},
        {"method": "supcon"},
        {"metric": "macro_f1"},
        {"test_rows": 10},
    ):
        assert done(**changes) == 0, changes


def test_failed_trials_do_not_stop_the_rest(run, sweep_file, tmp_path):
    text = FILE.replace("[1e-4, 1e-2]", "[1e30, 1e-2]").replace("train_layers = 1", "")
    sweep_file.write_text(text + "[compare]\ntrain_layers = [1, 99]")
    status, output, errors = run("sweep", sweep_file, "--out", tmp_path / "runs")
    table = sweep.load(tmp_path / "runs")
    assert list(table.status) == ["failed", "done"] * 2 + ["failed"] * 4
    assert list(table.selected) == [False, True] * 2 + [False] * 4
    assert "finite" in table.error[0]
    assert "has 3 layers" in table.error[4]
    assert status == 1
    assert "6 of 8 trials failed" in output
    assert "Traceback" not in errors


def test_a_batch_that_runs_out_of_memory_is_run_one_by_one(finished, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr("jaxprompt.engine.training.loop.batched_training_steps", exhausted)
    assert_alike(sweep.run(config(), tmp_path, together=4, verbose=False), finished[1])


def test_a_dry_run_batches_as_memory_allows_and_writes_nothing(run, sweep_file, tmp_path, monkeypatch, trained):
    status, output, _ = run("sweep", sweep_file, "--out", tmp_path / "runs", "--dry-run")
    assert status == 0
    assert "4 distinct trials, 0 of them done. 1 training step(s) to compile" in output
    assert not (tmp_path / "runs").exists()
    widths = []
    for limit in (10**4, 6 * 10**6, 10**9):
        monkeypatch.setattr(hardware, "device_bytes", lambda limit=limit: limit)
        widths.append(sweep.run(config(), dry_run=True).together[0])
    assert (widths, trained) == ([1, 2, 4], [])


def test_zero_shot_trials_run_once_for_all_splits_and_rates(tmp_path):
    grid = {"shots": 0, "compare": {"method": ["cloze", "retrieval"]}}
    table = sweep.run(config(**grid), tmp_path, verbose=False)
    assert (len(table), table.trial.nunique()) == (8, 2)
    options = {key: config()[key] for key in ("model", "template", "words", "precision")}
    stored = PromptClassifier(method="retrieval", verbose=False, **options).fit(unlabeled=ROWS[:40])
    expected = [each.evaluate(ROWS[40:])["accuracy"] for each in (PromptClassifier(**options), stored)]
    assert list(sweep.summarize(table)["mean"]) == expected
    assert sweep.report(table).startswith("Accuracy out of 100.\n")


def test_the_caption_tells_of_test_rows_that_were_trained_on(finished, tmp_path):
    leaking = config(shots="all", split_seeds=[13], tasks={"colours": {"train": ROWS[:40], "test": ROWS[35:]}})
    sweep.run(leaking | {"train_layers": 0}, tmp_path, verbose=False)
    assert "In colours, up to 5 test rows are also" in sweep.report(tmp_path)
    assert "test rows" not in sweep.report(finished[1])


def test_the_example_runs_from_a_clone(tmp_path):
    example = Path(__file__).parents[1] / "examples/sweep.toml"
    text = example.read_text().replace("distilbert/distilroberta-base", str(TINY))
    (shutil.copytree(example.parent, tmp_path / "examples") / "sweep.toml").write_text(text)
    assert list(sweep.run(tmp_path / "examples/sweep.toml", dry_run=True).status) == ["pending"] * 8


def test_settings_reach_their_trials():
    grid = {"compare": {"method": ["cloze", ["supcon", "retrieval:k=2"]]}, "tune": {"retrieval": {"weight": [0, 0.5]}}}
    table = sweep.run(config(**grid, seed=[0, 1], split_seeds=[13]), dry_run=True)
    assert list(table.method) == ["cloze"] * 4 + ["supcon+retrieval:k=2"] * 4
    assert table.groupby("method").trial.nunique().tolist() == [2, 4]
    assert table.compilation.nunique() == 3


def test_a_killed_sweep_resumes_inside_its_trial(sweep_file, finished, tmp_path):
    arguments = [sweep_file, "--out", (out := tmp_path / "runs"), "--checkpoint-seconds", "0"]
    with subprocess.Popen([sys.executable, "-m", "jaxprompt", "sweep", *arguments]) as process:
        while process.poll() is None and not list(out.glob("checkpoints/*/*/[2-6]")):
            time.sleep(0.005)
        process.kill()
    assert "have not run" in sweep.report(out)
    table = sweep.run(sweep_file, out, verbose=False)
    assert table.resumed_from_step.max() >= 2
    assert_alike(table, finished[1])
    assert not list((out / "checkpoints").iterdir())


def test_two_hosts_share_the_trials(sweep_file, finished, tmp_path):
    outputs = on_two_hosts("sweep", sweep_file, "--out", tmp_path / "runs", "--checkpoint-seconds", 0, "--devices", 1)
    table = sweep.load(tmp_path / "runs/results.jsonl")
    assert list(table.host) == [0, 0, 1, 1]
    assert_alike(table, finished[1])
    assert all(sweep.report(table) in output for output in outputs)


def test_a_bucket_holds_the_results(finished, monkeypatch):
    class Bucket(fsspec.get_filesystem_class("memory")):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: Bucket())
    assert_alike(sweep.run(config(), "gs://bucket/runs", verbose=False), finished[1])
    assert_alike(sweep.load("gs://bucket/runs/results.jsonl"), finished[1])
    assert set(sweep.run(config(), "gs://bucket/runs", dry_run=True).status) == {"done"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rates": 1}, "Did you mean 'learning_rate'"),
        ({"batch_size": [2, 4]}, r"move it to \[compare\] or \[tune\]"),
        ({"learning_rate": 1e-5}, "set in two places"),
        ({"tune": {"learning_rate": 1e-5}}, "needs a list"),
        ({"tune": {"learning_rate": [-1]}}, "above 0"),
        ({"tune": {"test_rows": [5, 10]}}, "dev cannot choose"),
        ({"compare": {"split_seeds": [1]}}, "top of the file"),
        ({"split_seeds": [1, 1]}, "twice"),
        ({"tasks": {}}, "No task"),
        ({"task": "sst2"}, r"\[tasks.colours\] is not among"),
        ({"task": "sst-3", "tasks": {}}, "Unknown task"),
        ({"tasks": {"mine": {"train": "missing.csv", "test": ROWS}}}, "no file missing.csv"),
        ({"method": "supcn"}, "Did you mean 'supcon'"),
        ({"supcon": {"temperature": 0.1}}, "no trial has the method 'supcon'"),
        ({"shots": 11}, "has 20 rows"),
        ({"shots": 0, "method": "retrieval", "tune": {"retrieval.k": [1, 2]}}, "no dev set"),
        ({"method": "demonstrations+supcon"}, r'list them: \["demonstrations", "supcon"\]'),
        ({"task": {"mine": {}}}, r"under \[tasks.NAME\]"),
        ({"seeds": [1]}, "split_seeds draws"),
        ({"metric": "auc"}, "Unknown metric"),
        ({"seed": range(50_000)}, "limit is 100,000"),
    ],
)
def test_mistakes_in_the_file_are_found_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(JaxpromptError, match=message):
        sweep.run(config(**changes), tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_another_programs_results_are_left_alone(tmp_path):
    (tmp_path / "results.jsonl").write_text("mine")
    with pytest.raises(JaxpromptError, match="no sweep wrote"):
        sweep.run(config(), tmp_path)
    assert (tmp_path / "results.jsonl").read_text() == "mine"


def test_a_folder_in_format_1_opens_and_is_not_run_again(trained, tmp_path):
    folder = shutil.copytree(FIXTURES / "sweep-format-1", tmp_path / "runs")
    saved = sweep.load(folder)
    assert list(saved.status) == ["done"] * 4
    assert_alike(sweep.run(config(), folder, verbose=False), saved)
    assert trained == []


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_file_loads(path):
    grid = read_grid(path)
    assert grid.compare
    assert (path.parent.name == "reduced") == (grid.note or "").startswith("Reduced")
