"""Record what a spread of methods does, so that a change to the code can be shown to change nothing.

python experiments/behaviour.py before.json           # on the old code
python experiments/behaviour.py after.json before.json

For each method it keeps the predictions, the number of compilations and the time of a second fit. It also keeps a
sweep's trial ids and scores. It uses the tests' tiny models, or with --real a few fits of distilroberta-base.
"""

import argparse
import json
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jaxprompt import EntityTagger, PromptClassifier, PromptGenerator, sweep

ROOT = Path(__file__).parents[1]
TEMPLATES = ["{text} It was {mask}.", "{text} This is {mask}."]
WORDS = {"negative": "terrible", "positive": "great"}
TRAIN, TEST = (pd.read_csv(ROOT / f"examples/{name}.csv") for name in ("train", "test"))
POOL = [*TRAIN.text, *TEST.text]


def tiny_model(family: str, scratch: Path) -> str:
    folder = Path(shutil.copytree(ROOT / "tests/fixtures/families" / family, scratch / family))
    shutil.copy(ROOT / "tests/fixtures/backbone/tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"mask_token": "<mask>"}')
    return str(folder)


def cases(scratch: Path, real: bool) -> dict:
    model = "distilbert/distilroberta-base" if real else str(ROOT / "tests/fixtures/backbone")
    plain = {"precision": "float32", "verbose": False}
    tuned = plain | {"model": model, "template": TEMPLATES[0], "words": WORDS, "steps": 20}
    tuned |= {} if real else {"learning_rate": 3e-3}
    frozen = plain | {"model": model, "template": TEMPLATES[0], "words": WORDS}

    def classify(options, **data):
        return lambda: PromptClassifier(**options).fit(**data).predict_proba(TEST).tolist()

    def swept():
        config = {key: value for key, value in tuned.items() if key != "verbose"}
        config |= {"shots": 3, "split_seeds": [13, 21], "tune": {"seed": [0, 1]}}
        config |= {"compare": {"method": ["cloze"] if real else ["cloze", "supcon", "retrieval", "soft-prompt"]}}
        config |= {"tasks": {"reviews": {name: str(ROOT / f"examples/{name}.csv") for name in ("train", "test")}}}
        table = sweep.run(config, tempfile.mkdtemp(dir=scratch), together=1 if real else 2, verbose=False)
        return dict(zip(table.trial, table[["dev_score", "test_score", "last_loss"]].to_numpy().tolist(), strict=True))

    found = {
        "cloze": classify(tuned, X=TRAIN, dev=TEST),
        "supcon": classify(tuned | {"method": "supcon"}, X=TRAIN),
        "ensemble": classify(tuned | {"template": TEMPLATES}, X=TRAIN, dev=TEST),
        "sweep": swept,
    }
    if real:
        return found | {"auto": classify(plain | {"method": "auto:fast=true"}, X=TRAIN, unlabeled=POOL)}
    bart, gpt2 = tiny_model("bart", scratch), tiny_model("gpt2", scratch)
    domains = TRAIN.assign(domain=np.resize(["books", "films", "tools"], len(TRAIN)))
    tags = [["the", "red", "box"], ["blue", "way"]], [["O", "B-colour", "O"], ["B-colour", "O"]]
    found |= {
        str(method): classify(tuned | {"method": method}, X=TRAIN)
        for method in ("finetune", ["demonstrations", "retrieval"], "p-tuning", "dart:fluency=0.1", "kpt")
    }
    return found | {
        "all layers": classify(tuned | {"train_layers": "all"}, X=TRAIN),
        "in-context": classify(frozen | {"model": gpt2, "method": ["in-context", "calibrate"]}, X=TRAIN),
        "pero": classify(frozen | {"method": "pero:population=3,generations=2"}, X=TRAIN),
        "separate members": classify(tuned | {"template": TEMPLATES, "method": "ensemble:shared=false"}, X=TRAIN),
        "mixture": classify(tuned | {"template": TEMPLATES, "method": "ensemble:rule=soft"}, X=TRAIN),
        "no labels": classify(frozen | {"method": "retrieval"}, unlabeled=POOL),
        "auto": classify(plain | {"model": model, "method": f"auto:encoders={model}"}, X=TRAIN, unlabeled=POOL),
        "pet": classify(tuned | {"template": TEMPLATES, "method": "pet:generations=2"}, X=TRAIN, unlabeled=POOL),
        "cotrain": classify(tuned | {"method": f"cotrain:small_model={model},rounds=1"}, X=TRAIN, unlabeled=POOL),
        "lotclass": classify(
            tuned | {"method": "lotclass:least=1", "words": {"negative": "the", "positive": "and"}}, unlabeled=POOL
        ),
        "pada": classify(plain | {"model": bart, "method": "pada", "steps": 10}, X=domains),
        "generator": lambda: (
            PromptGenerator(bart, steps=10, **plain).fit(TRAIN.text, TRAIN.label).score(TEST.text, TEST.label).tolist()
        ),
        "tagger": lambda: EntityTagger(bart, steps=10, **plain).fit(*tags).history_.losses,
    }


def record(real: bool) -> dict:
    compilations, results = [], {}
    jax.config.update("jax_enable_compilation_cache", False)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if event.endswith("backend_compile_duration") else None
    )
    scratch = Path(tempfile.gettempdir()) / "jaxprompt-behaviour"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    for name, run in cases(scratch, real).items():
        compilations.clear()
        results[name] = {"values": run(), "compilations": len(compilations)}
        began = time.perf_counter()
        run()
        results[name]["seconds"] = time.perf_counter() - began
    return results


def compare(after: dict, before: dict) -> None:
    for name, old in before.items():
        new = after[name]
        tables = [pd.DataFrame(result["values"]) for result in (old, new)]
        same_ids = list(tables[0].columns) == list(tables[1].columns)
        gap = np.abs(tables[0].to_numpy() - tables[1].to_numpy()).max()
        print(
            f"{name:34} largest difference {gap:.1e}{'' if same_ids else ', OTHER TRIAL IDS'}; "
            f"compilations {old['compilations']} to {new['compilations']}; "
            f"{old['seconds']:.2f} s to {new['seconds']:.2f} s"
        )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("before", type=Path, nargs="?")
parser.add_argument("--real", action="store_true")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
arguments.out.write_text(json.dumps(results := record(arguments.real)))
if arguments.before:
    compare(results, json.loads(arguments.before.read_text()))
