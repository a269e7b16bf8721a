"""The 24 orders of four demonstrations with GPT-2 on SST-2: those that entropy chooses, beside the mean of all.

python experiments/ordering.py --seeds 0 1 --scored 100
"""

import argparse

import numpy as np
from common import task_rows

from jaxprompt import PromptClassifier
from jaxprompt.data import Dataset
from jaxprompt.methods import Ordered
from jaxprompt.methods.ordering import logits_in_order
from jaxprompt.strategies.training_data import labelled_rows

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws other demonstrations")
parser.add_argument("--scored", type=int, help="score a fixed sample of so many test rows")
parser.add_argument("--pero", action="store_true", help="run PERO too, which chooses its own demonstrations")
arguments = parser.parse_args()

train, dev, test, _ = task_rows("sst2", scored=arguments.scored)
options = {"template": "Review: {text}\nSentiment: {mask}", "words": {0: "Negative", 1: "Positive"}, "verbose": False}
for seed in arguments.seeds:
    fitted = PromptClassifier("openai-community/gpt2", method="in-context", seed=seed, **options).fit(train)
    rows, labels = labelled_rows(Dataset(test, labelled=True), fitted.classes_)
    entropies = Ordered().entropies(fitted.predictor_)
    right = {
        order: 100 * np.mean(logits_in_order(fitted.predictor_, rows, [order] * len(rows)).argmax(axis=1) == labels)
        for order in entropies
    }
    every = list(right.values())
    print(f"seed {seed}: all {np.mean(every):.1f}, from {min(every):.1f} to {max(every):.1f}")
    for name, step in (("GlobalE", 1), ("LocalE", -1)):
        ranked = [right[order] for order in sorted(entropies, key=lambda own: entropies[own][::step], reverse=True)]
        print(f"  {name}: the first {ranked[0]:.1f}, the first four {np.mean(ranked[:4]):.1f}", flush=True)
    if arguments.pero:
        searched = fitted.set_params(method="pero").fit(train, dev=dev)
        print(f"  PERO: {100 * searched.evaluate(test)['accuracy']:.1f}", flush=True)
