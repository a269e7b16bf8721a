import csv
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file, save_file

from jaxprompt import PromptClassifier
from jaxprompt.cli import main
from jaxprompt.engine import hardware
from jaxprompt.strategies.auto import readers as auto

jax.config.update("jax_num_cpu_devices", 8)
# Most of the suite's time goes to tracing and compiling tiny programs.
gc.set_threshold(100_000, 50, 100)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"  # for the processes that tests start
collect_ignore = ["fixtures"]

FIXTURES = Path(__file__).parent / "fixtures"
THOROUGH = bool(os.environ.get("JAXPROMPT_THOROUGH"))
TINY = str(FIXTURES / "backbone")
TEMPLATE = "{text} It was {mask}."
WORDS = {"negative": "terrible", "positive": "great"}

# A task that a tiny random model can learn in a few steps.
TEXTS = [
    f"{colour} {template_encoder}"
    for template_encoder in ("", "and the box", "it is", "on the way to the office")
    for colour in ("red red", "blue blue")
]
LABELS = ["negative", "positive"] * 4
QUICK = {"model": TINY, "steps": 30, "learning_rate": 3e-3, "precision": "float32", "verbose": False}


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not THOROUGH:
        pytest.skip("it is slow, and runs with JAXPROMPT_THOROUGH=1")


@pytest.fixture(scope="session", autouse=True)
def _private_compilation_cache(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session", autouse=True)
def _one_device():
    """Programs for several devices compile more slowly, so only tests that ask for `all_devices` see the rest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "local_devices", lambda: jax.local_devices()[:1])
        yield


@pytest.fixture
def all_devices(monkeypatch):
    monkeypatch.setattr(hardware, "local_devices", jax.local_devices)


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """A tiny model spends its time compiling, and a real one running."""
    if Path("/proc/self/maps").exists() and Path("/proc/self/maps").read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()  # tests compile functions of their own, which the engine never releases
    jax.config.update("jax_disable_most_optimizations", "real" not in request.keywords)


@pytest.fixture(autouse=True)
def _tiny_sentence_encoder(request, monkeypatch, shallow):
    if "real" not in request.keywords:
        monkeypatch.setattr("jaxprompt.methods.core.sentence_encoder.DEFAULT_ENCODER", shallow)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("JAXPROMPT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXPROMPT_DATA does not name the folder of real data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def fitted():
    return PromptClassifier(template=TEMPLATE, words=WORDS, **QUICK).fit(TEXTS, LABELS)


@pytest.fixture(scope="session")
def saved(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    fitted.save(folder)
    return folder


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    """The tiny backbone's first layer alone, which compiles in half the time."""
    folder = Path(shutil.copytree(TINY, tmp_path_factory.mktemp("models") / "shallow"))
    weights = load_file(folder / "model.safetensors")
    kept = {name: array for name, array in weights.items() if ".layer.0." in name or ".layer." not in name}
    save_file(kept, folder / "model.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=1)
    return str(folder)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a family's name to the folder of its tiny model."""
    root = Path(shutil.copytree(FIXTURES / "families", tmp_path_factory.mktemp("models") / "families"))
    for folder in filter(Path.is_dir, root.iterdir()):
        shutil.copy(FIXTURES / "backbone/tokenizer.json", folder)
        (folder / "tokenizer_config.json").write_text('{"mask_token": "<mask>"}')
    return lambda name: str(root / name)


@pytest.fixture
def tiny_defaults(monkeypatch, shallow, family):
    """`auto` chooses among tiny models."""
    shallow_ones = ("ENCODER", "PROMPTED_MODEL", "MULTILINGUAL_ENCODER")
    others = ("TOPIC_ENCODER", "ENCODER_FOR_MANY_CLASSES", "MULTILINGUAL_MODEL")
    models = dict.fromkeys(shallow_ones, shallow) | dict.fromkeys(others, family("mpnet"))
    for name, model in (models | dict.fromkeys(("ANSWERER", "SMALL_ANSWERER"), family("t5"))).items():
        monkeypatch.setattr(auto, name, model)


@pytest.fixture
def backbone_copy(tmp_path):
    return Path(shutil.copytree(TINY, tmp_path / "backbone"))


@pytest.fixture
def train_csv(tmp_path):
    return write_csv(tmp_path / "train.csv", [["text", "label"], *zip(TEXTS, LABELS, strict=True)])


@pytest.fixture
def run(capsys):
    """Runs a command in this process, and returns its status, standard output and standard error."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def on_two_hosts(*arguments):
    """Runs a command as two processes of two devices each, joined over loopback. Returns their standard outputs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "jaxprompt", *map(str, arguments), "--coordinator", address, "--hosts", "2"]
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    hosts = [
        subprocess.Popen([*command, "--host-index", index], env=environment, stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    try:
        outputs = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    return outputs


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
