"""The notebooks, run in a real kernel on the tiny model, and the script that launches a pod."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
from conftest import write_csv
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "colab").glob("*.ipynb"))
SMALLER = {
    '"task": "trec"': '"task": "mr", "steps": 2, "train_layers": 1',
    "[13, 21, 42, 87, 100]": "[13, 21]",
    '"supcon", "retrieval"': '"finetune"',
}


def execute(name, model, folder, monkeypatch, changes=SMALLER):
    """Returns everything that the notebook showed."""
    notebook = nbformat.read(ROOT / f"colab/{name}.ipynb", 4)
    for cell in notebook.cells:
        for old, new in (changes | {'"FacebookAI/roberta-base"': repr(model)}).items():
            cell.source = cell.source.replace(old, new)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "RUNNING ON THE CPU" in shown
    return shown


def test_the_classifier_notebook(shallow, tmp_path, monkeypatch):
    assert "prediction" in execute("classifier", shallow, tmp_path, monkeypatch)
    assert len(list(tmp_path.glob("*/for-pytorch/model.safetensors"))) == 1


def test_the_sweep_notebook(shallow, tmp_path, monkeypatch):
    (tmp_path / "mr").mkdir()
    for name in ("train", "test"):
        write_csv(tmp_path / f"mr/{name}.csv", [[at % 2, f"{name} review {at}"] for at in range(70)])
    monkeypatch.setenv("JAXPROMPT_DATA", str(tmp_path))
    shown = execute("sweep", shallow, tmp_path, monkeypatch)
    assert all(part in shown for part in ("Paired difference", "image/png", "tabular"))
    assert "failed" not in shown


def test_the_labelling_notebook(shallow, tmp_path, monkeypatch):
    rows = [[f"{colour} {colour} number {at}", colour] for at in range(20) for colour in ("red", "blue")]
    for name in ("train", "test"):
        write_csv(tmp_path / f"{name}.csv", [["text", "category"], *rows])
    changes = {
        'DATA = "https:': f'DATA = "{tmp_path}"  # "',
        "rows=80": "rows=8",
        "=classes)": f'=classes, method="auto:fast=true,encoders={shallow}")',
    }
    shown = execute("labelling", shallow, tmp_path, monkeypatch, changes)
    assert all(part in shown for part in ("label_probability", "novelty"))


def test_the_pmap_notebook(shallow, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    shown = execute("pure-losses", shallow, tmp_path, monkeypatch)
    assert "on 2 x cpu" in shown
    assert len(re.findall(r"loss \d+\.\d+", shown)) == 10


@pytest.fixture
def install_cell(tmp_path, monkeypatch):
    """Runs the first cell as on a fresh TPU runtime, and returns pip's arguments."""
    (source,) = {nbformat.read(path, 4).cells[2].source for path in NOTEBOOKS}
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * (name == "libtpu"))
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"numpy": ["numpy"], "absent": ["absent"]})
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: commands.append(command) or SimpleNamespace(returncode=0)
    )
    return lambda: exec(source, {}) or commands[-1]


def test_the_install_keeps_imported_libraries_and_pairs_jax_with_libtpu(install_cell, tmp_path):
    (tmp_path / "jaxprompt").mkdir()
    *_, option, pins, wanted = install_cell()
    assert wanted == f"jaxprompt[tfds,tpu] @ {(tmp_path / 'jaxprompt').as_uri()}"
    assert (option, Path(pins).read_text()) == ("--constraint", f"numpy=={np.__version__}")


def test_with_no_source_the_first_cell_offers_an_upload(install_cell, monkeypatch):
    files = SimpleNamespace(upload=lambda: {"source.zip": b""})
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    assert install_cell()[-1].endswith("/source.zip")


FAKE_PYTHON = """
if [ "$2" = pip ]; then install -D "$0" tools/bin/uv
elif [ "$1" = venv ]; then echo "$*" > ../venv.log; install -D "$0" "${@: -1}/bin/python"
elif [ "$2" = jaxprompt ]; then
  printf "%s\\n" "$@" >> ../ran; echo sweeping; until [ -f ../finish ]; do sleep 0.05; done; exit 3
fi"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the script sends a commit, and this is not a clone")
def test_the_pod_script_brings_a_python_and_outlives_its_connection(tmp_path):
    """gcloud's stand-in treats a folder as the worker. One script stands in for pip, uv and the sweep."""
    stand_ins = {
        "gcloud": 'echo "$*" >> gcloud.log; if [ "$4" = scp ]; then cp -rT "$6" "${7#*:}"; else eval "${@: -1}"; fi',
        "python3": FAKE_PYTHON,
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (data := tmp_path / "my data").mkdir()
    (data / "rows.csv").touch()
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "JAXPROMPT_DATA": str(data)}
    out = "gs://bucket/a b;$(c)"
    arguments = ["pod", "zone", ROOT / "experiments/paper/supcon-table.toml", out, "--together", "4"]

    def launch():
        command = [ROOT / "experiments/launch_pod.sh", *arguments]
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        assert "sweeping\n" in process.stdout
        return process

    try:
        os.killpg(launch().pid, signal.SIGHUP)
        second = launch()
    finally:
        (tmp_path / "finish").touch()
    assert second.wait(20) == 3
    ran = (tmp_path / "ran").read_text().splitlines()
    assert ran == ["-m", "jaxprompt", "sweep", "sweep.toml", "--distributed", "--out", out, "--together", "4"]
    assert "--python 3.14" in (tmp_path / "venv.log").read_text()
    assert (tmp_path / "gcloud.log").read_text().count("--zone zone --worker all") == 4
    remote = min(tmp_path.glob("jaxprompt-launch-*"))
    assert all((remote / name).exists() for name in ("code/setup.cfg", "data/rows.csv", "sweep.toml"))
