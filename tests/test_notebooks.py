"""The notebooks, run in a real kernel on the tiny model, and the script that launches a pod."""

import json
import os
import re
import subprocess
from pathlib import Path

import nbformat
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


def execute(name, model, folder, monkeypatch):
    """Returns everything that the notebook showed."""
    notebook = nbformat.read(ROOT / f"colab/{name}.ipynb", 4)
    for cell in notebook.cells:
        for old, new in (SMALLER | {'"FacebookAI/roberta-base"': repr(model)}).items():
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


def test_the_pmap_notebook(shallow, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    shown = execute("pure-losses", shallow, tmp_path, monkeypatch)
    assert "on 2 x cpu" in shown
    assert len(re.findall(r"loss \d+\.\d+", shown)) == 10


def test_a_hosted_tpu_runtime_installs_jax_and_libtpu_together(tmp_path, monkeypatch):
    (source,) = {nbformat.read(path, 4).cells[2].source for path in NOTEBOOKS}
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name])
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command[-1]))
    with pytest.raises(FileNotFoundError, match="Upload"):
        exec(source, {})
    (tmp_path / "jaxprompt").mkdir()
    exec(source, {})
    assert commands == [f"jaxprompt[tfds,tpu] @ {(tmp_path / 'jaxprompt').as_uri()}"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the script sends a commit, and this is not a clone")
def test_the_pod_script_runs_the_sweep_on_every_worker(tmp_path):
    """gcloud's stand-in treats a folder as the worker, and Python's records its arguments."""
    stand_ins = {
        "gcloud": 'echo "$*" >> gcloud.log; if [ "$4" = scp ]; then cp -r "$6" "${7#*:}"; else eval "${@: -1}"; fi',
        "fake-python": '[ "$2" != venv ] || install -D "$0" "$3/bin/python"; printf "%s\\n" "$@" > ../last',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (data := tmp_path / "my data").mkdir()
    (data / "rows.csv").touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "fake-python", "JAXPROMPT_DATA": str(data)}
    out = "gs://bucket/a b;$(c)"
    arguments = ["pod", "zone", ROOT / "experiments/paper/supcon-table.toml", out, "--together", "4"]
    subprocess.run(
        [ROOT / "experiments/launch_pod.sh", *arguments], cwd=tmp_path, env=os.environ | environment, check=True
    )
    ran = (tmp_path / "last").read_text().splitlines()
    assert ran == ["-m", "jaxprompt", "sweep", "sweep.toml", "--distributed", "--out", out, "--together", "4"]
    assert (tmp_path / "gcloud.log").read_text().count("--zone zone --worker all") == 2
    (remote,) = tmp_path.glob("jaxprompt-launch-*")
    assert all((remote / name).exists() for name in ("code/setup.cfg", "data/rows.csv", "sweep.toml"))
