"""A search from no template and no words, beside LM-BFF's manual prompt. Only the winner on dev meets the test set.

python experiments/search.py sst2
"""

import argparse
import time

from common import MODEL, task_rows

from jaxprompt import PromptClassifier
from jaxprompt.cli.display import prompts
from jaxprompt.data.benchmarks.presets import find_preset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("task")
parser.add_argument("--split", type=int, default=13)
parser.add_argument(
    "--find", nargs="*", default=(), help="with templates or triggers alone, the manual words are given"
)
arguments = parser.parse_args()

preset, (train, dev, test, _) = find_preset(arguments.task), task_rows(arguments.task, arguments.split)
words, began = preset.words if arguments.find and "words" not in arguments.find else None, time.perf_counter()
table = PromptClassifier(MODEL, words=words).search(train, dev=dev, find=arguments.find)
print(f"{arguments.task}, split {arguments.split}: {time.perf_counter() - began:.0f} s")
print(prompts(table.to_dict("records")), flush=True)
for name, prompt in (("searched", table.iloc[0]), ("manual", preset)):
    fitted = PromptClassifier(MODEL, prompt.template, prompt.words, verbose=False).fit(train, dev=dev)
    print(f"{name}: {100 * fitted.evaluate(test)['accuracy']:.1f}", flush=True)
