import csv
import io
import json
import subprocess
import sys
from itertools import product

import pytest

from jaxprompt import JaxpromptError, sweep

SPLITS = [13, 21, 42, 87, 100]


def lines(task="sst2"):
    """The rate that is better on dev is the worse on test."""
    common = {"compare": ["task", "method"], "tune": ["learning_rate"], "seed": 0, "metric": "accuracy", "error": None}
    return [
        common
        | {
            "task": task,
            "method": method,
            "split_seed": split,
            "learning_rate": rate,
            "status": "done",
            "selected": False,
        }
        | {"dev_score": dev, "test_score": 0.90 + 0.01 * at + bonus + (0.02 * (at % 2) if method == "supcon" else 0)}
        for method, (at, split), (rate, dev, bonus) in product(
            ["cloze", "supcon"], enumerate(SPLITS), [(1e-5, 0.5, 0.03), (2e-5, 0.8, 0), (5e-5, 0.8, 0.03)]
        )
    ]


@pytest.fixture
def write(tmp_path):
    def write(lines):
        (path := tmp_path / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return write


def test_dev_chooses_and_the_first_wins_ties(write):
    cloze, supcon = sweep.summarize(write(lines())).itertuples()
    assert (cloze.mean, cloze.std, cloze.n) == pytest.approx((0.92, 0.01414214, 5))
    assert (supcon.difference, supcon.difference_std) == pytest.approx((0.008, 0.00979796))


def test_each_format(run, write):
    path = write(lines())
    markdown, latex, table = (run("report", path, "--format", name)[1] for name in ("markdown", "latex", "csv"))
    assert "| task | cloze | supcon |\n|---|---|---|\n| sst2 | 92.0 (1.4) | 92.8 (1.7) |" in markdown
    assert "| sst2 | +0.8 (1.0) |" in markdown
    assert r"sst2 & 92.0 (1.4) & 92.8 (1.7) \\" in latex
    assert [float(row["mean"]) for row in csv.DictReader(io.StringIO(table))] == pytest.approx([0.92, 0.928])
    assert "| sst2 | -0.8 (1.0) |" in run("report", path, "--baseline", "supcon")[1]
    assert sweep.report(sweep.load(path)) == markdown


def test_tasks_can_run_across(write):
    text = sweep.report(write(lines() + lines("mr")), column="task")
    assert "| method | sst2 | mr |" in text
    assert "Paired" not in text


def test_an_unfinished_split_is_left_out_and_said(write):
    partial = lines()
    partial[-1] |= {"status": "pending", "dev_score": None, "test_score": None}
    text = sweep.report(write(partial))
    assert "| 92.0 (1.4) | 92.5 (1.8), 4 of 5 |" in text
    assert "| +1.0 (1.0), 4 of 5 |" in text
    assert "1 of 30 trials have not run" in text


def test_names_stay_text(write, tmp_path):
    path = write(lines(r"=a|b_1 & \input{x} <i>$\frac$"))
    assert r"| =a\|b_1 \& \\input{x} \<i\>\$\\frac\$ |" in sweep.report(path, plot=tmp_path / "plot.svg")
    assert r"b\_1 \& \textbackslash{}input\{x\}" in sweep.report(path, format="latex")
    assert sweep.report(path, format="csv").splitlines()[1].startswith("'=a|b")


def test_a_curve_is_drawn_and_replaces_only_an_earlier_plot(write, tmp_path):
    path = write([line | {"compare": ["method", "learning_rate"], "tune": []} for line in lines()])
    for _ in range(2):
        assert "learning_rate=2e-05" in sweep.report(path, plot=tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "mine.png").write_text("mine")
    with pytest.raises(JaxpromptError, match="not an earlier plot"):
        sweep.report(path, plot=tmp_path / "mine.png")


def test_mistakes(run, write, tmp_path):
    assert "not a sweep's folder" in run("report", tmp_path)[2]
    assert "Did you mean 'cloze'" in run("report", write(lines()), "--baseline", "close")[2]
    assert "does not compare 'shots'" in run("report", write(lines()), "--column", "shots")[2]
    assert "not a sweep's results" in run("report", write([{"prediction": 1}]))[2]


def test_a_report_needs_no_jax(write):
    code = "import sys; from jaxprompt.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "report", write(lines())], capture_output=True).returncode == 0
