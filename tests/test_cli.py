import json
import signal
import subprocess
import sys

import pytest
from conftest import LABELS, TEMPLATE, TEXTS, TINY

from jaxprompt import PromptClassifier

COMMAND = [sys.executable, "-m", "jaxprompt"]
QUICK = ["--model", TINY, "--steps", "30", "--learning-rate", "3e-3", "--precision", "float32"]


def test_fit_predict_evaluate_inspect_export(run, train_csv, tmp_path, fitted):
    model = tmp_path / "model"
    words = ["--template", TEMPLATE, "--words", "negative=terrible", "positive=great"]
    status, out, err = run("fit", train_csv, "--out", model, *QUICK, *words)
    assert (status, out) == (0, "")
    assert "8 rows; text = 'text', label = 'label'" in err
    assert (PromptClassifier.load(model).predict_proba(TEXTS) == fitted.predict_proba(TEXTS)).all()

    rows = [json.loads(line) for line in run("predict", train_csv, "--model", model)[1].splitlines()]
    assert [list(row) for row in rows] == [
        ["text", "label", "prediction", "confidence", "novelty", "probabilities"]
    ] * 8
    assert [row["prediction"] for row in rows] == LABELS

    report = json.loads(run("evaluate", train_csv, "--model", model, "--json")[1])
    assert (report["n"], report["accuracy"], report["macro_f1"]) == (8, 1, 1)
    assert "accuracy 1.0000" in run("evaluate", train_csv, "--model", model)[1]
    assert "'<s>red red It was<mask>.</s>'" in run("inspect", train_csv, "--model", model, "--rows", 1)[1]
    assert run("export", "--model", model, "--out", tmp_path / "exported")[0] == 0
    assert (tmp_path / "exported/model.safetensors").exists()


def test_words_match_integer_labels_and_dev_may_be_another_format(run, tmp_path):
    train, dev = tmp_path / "train.jsonl", tmp_path / "dev.tsv"
    train.write_text("\n".join(json.dumps({"sentence": text, "label": at % 2}) for at, text in enumerate(TEXTS)))
    dev.write_text("Sentence\tLabel\nred red\t0\nblue blue\t1\n")
    status, _, err = run(
        "fit", train, "--dev", dev, "--out", tmp_path / "model", *QUICK, "--words", "0=terrible", "1=great,good"
    )
    assert status == 0
    assert "dev accuracy 1.000" in err
    assert PromptClassifier.load(tmp_path / "model").predict(TEXTS[:2]).tolist() == [0, 1]


def test_zero_shot_from_standard_input():
    arguments = ["predict", "-", "--model", TINY, "--words", "no=terrible", "yes=great"]
    done = subprocess.run([*COMMAND, *arguments], input="fun, really\nNA\n", capture_output=True, text=True, check=True)
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["fun, really", "NA"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "--out", "model"], "There is no file absent.csv"),
        (["fit", "train.csv", "--out", "."], "holds other files"),
        (["fit", "train.csv", "--out", "train.csv/model"], "Cannot write in"),
        (["fit", "train.csv", "--out", "model", "--lerning-rate", "1"], "--learning-rate"),
        (["fit", "train.csv", "--out", "model", "--words", "great"], "--words takes pairs"),
        (["fit", "train.csv", "--out", "model", "--columns", "text=txt"], "Did you mean 'text'"),
        (["fit", "train.csv", "--out", "model", "--model", TINY, "--learning-rate", "1e30"], "stopped being finite"),
        (["predict", "train.csv", "--model", TINY], "not a saved classifier"),
    ],
)
def test_mistakes_give_a_message_and_write_nothing(run, train_csv, monkeypatch, arguments, message):
    monkeypatch.chdir(train_csv.parent)
    status, out, err = run(*arguments)
    assert status != 0
    assert message in err
    assert (out, list(train_csv.parent.iterdir())) == ("", [train_csv])


def test_a_saved_model_keeps_its_prompt(run, saved, train_csv):
    status, _, err = run("predict", train_csv, "--model", saved, "--template", "{text} {mask}")
    assert (status, "has its own prompt" in err) == (1, True)


def test_ctrl_c_ends_a_fit_cleanly(train_csv, tmp_path):
    arguments = [
        "fit",
        train_csv,
        "--out",
        tmp_path / "model",
        "--model",
        TINY,
        "--steps",
        "5000",
        "--train-layers",
        "1",
    ]
    # A suite that runs in the background of a shell ignores this signal, and so would its children.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    with process:
        next(line for line in process.stderr if "Training" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in rest
    assert not (tmp_path / "model").exists()


def test_help_does_not_import_jax():
    code = "import sys, jaxprompt.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
