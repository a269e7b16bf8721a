"""Time `auto` beside SetFit, each in a fresh process with nothing compiled beforehand.

    python experiments/unfamiliar/speed.py --torch-python PYTHON

A fit is timed from the start of Python to a saved model, at 16 shots. SetFit's is timed at its defaults on CR alone,
because on the other tasks that takes from an hour to days. Both sides predict in bfloat16 if the CPU has it.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import pandas as pd
from tasks import GROUPS, SEEDS, draw, part

ROWS = {"cr": 1000, "clinc150": 1500, "medical_abstracts": 100, "hate_ko": 500}
SYSTEMS = ("SetFit", "auto", "auto:fast=true")


def fit_setfit(task: str, texts: list[str], labels: list[str], folder: str) -> Callable:
    import setfit_peer
    import torch

    body = setfit_peer.MULTILINGUAL_BODY if task in GROUPS["Other languages"] else setfit_peer.BODY
    if task == "cr":
        model = setfit_peer.fit(body, texts, labels, setfit_peer.default_steps(labels), bfloat16=False)
    else:  # prediction takes the same time however long the model was trained
        model = setfit_peer.SetFitModel.from_pretrained(body)
        model.model_head.fit(model.model_body.encode(labels), labels)
    model.save_pretrained(folder)
    model.model_body.to(torch.bfloat16 if setfit_peer.HAS_BFLOAT16 else torch.float32)
    return lambda new: model.model_head.predict_proba(model.model_body.encode(new))


def one_side(system: str, task: str, began: float) -> dict:
    train = draw(task, 16, SEEDS[0])
    texts = pd.concat([part(task, name) for name in ("test", "held_out", "train")]).text.tolist()[: ROWS[task]]
    with tempfile.TemporaryDirectory() as folder:
        if system == "SetFit":
            predict = fit_setfit(task, list(train.text), list(train.label), folder)
        else:
            from jaxprompt import PromptClassifier

            classifier = PromptClassifier(method=system, verbose=False).fit(list(train.text), list(train.label))
            classifier.save(folder)
            predict = classifier.predict_proba
        found = {"fit": time.time() - began if system != "SetFit" or task == "cr" else None}
    for name in ("first prediction", "second prediction"):
        began = time.perf_counter()
        predict(texts)
        found[name] = time.perf_counter() - began
    return found | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with SetFit")
    parser.add_argument("--tasks", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return print(json.dumps(one_side(*arguments.side[:2], float(arguments.side[2]))))
    environment, lines = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, []
    for task in arguments.tasks:
        for system in arguments.systems:
            python = arguments.torch_python if system == "SetFit" else sys.executable
            command = [python, __file__, "--side", system, task, str(time.time())]
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
            lines.append({"task": task, "system": system} | json.loads(output.splitlines()[-1]))
    print(pd.DataFrame(lines).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
