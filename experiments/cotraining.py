"""Co-training with no labels. The gold labels are read only to score the two models that it ends with.

python experiments/cotraining.py gpt3-cb
python experiments/cotraining.py sst2 --texts 500 --settings rounds=2,epochs=2
"""

import argparse
import time

from common import MODEL, data_folder

from jaxprompt import PromptClassifier
from jaxprompt.data import Dataset, read

QUESTION = "{premise}\nQuestion: {hypothesis} "


def from_gpt3(task: str) -> tuple[dict, str, str]:
    header, train, test = (f"gpt3-outputs/{task}-{name}" for name in ("calibration.json", "train.jsonl", "test.jsonl"))
    return {"probabilities": [data_folder() / name for name in (header, train, test)]}, train, test


def from_flan(folder: str, template: str, words: dict, train: str = "train.jsonl") -> tuple[dict, str, str]:
    return (
        {"model": "google/flan-t5-base", "template": template, "words": words},
        f"{folder}/{train}",
        f"{folder}/val.jsonl",
    )


SETTINGS = {
    "gpt3-rte": from_gpt3("rte"),
    "gpt3-cb": from_gpt3("cb"),
    "sst2": (
        {"model": MODEL, "template": "{text} It was {mask}.", "words": {0: "terrible", 1: "great"}},
        "SST-2/train_sentences.tsv",
        "SST-2/test.tsv",
    ),
    "flan-rte": from_flan(
        "superglue-RTE", QUESTION + "True or False? {mask}", {"entailment": "True", "not_entailment": "False"}
    ),
    "flan-cb": from_flan(
        "superglue-CB",
        QUESTION + "True, False, or Neither? {mask}",
        {"entailment": "True", "contradiction": "False", "neutral": "Neither"},
    ),
    # Its training file is not among the data, so the texts to learn from are the first of the validation file.
    "flan-boolq": from_flan(
        "superglue-BoolQ", "{passage}\nQuestion: {question}\nAnswer: {mask}", {False: "No", True: "Yes"}, "val.jsonl"
    ),
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("setting", choices=SETTINGS)
parser.add_argument("--texts", type=int, help="use only the first so many unlabelled texts")
parser.add_argument("--settings", default="", help="cotrain's, as in rounds=2,epochs=2")
parser.add_argument("--scored", type=int, help="score only the last so many test rows")
parser.add_argument("--calibrate", action="store_true", help="the prompted model's first labels")
parser.add_argument("--model", help="another prompted model")
arguments = parser.parse_args()

options, train, test = SETTINGS[arguments.setting]
options |= {"model": arguments.model} if arguments.model else {}
corrections = ["calibrate"] * arguments.calibrate
classifier = PromptClassifier(method=[f"cotrain:{arguments.settings}", *corrections], **options)
names = classifier.expected_names() or None
pool = [item.fields for item in Dataset(read(data_folder() / train), names)][: arguments.texts]
scored = list(Dataset(read(data_folder() / test), names, labelled=True))[-(arguments.scored or 0) :]
rows, labels = [item.fields for item in scored], [item.label for item in scored]
if train == test and not {tuple(row.values()) for row in pool}.isdisjoint(tuple(row.values()) for row in rows):
    parser.error("this setting has one file: keep its two parts apart with --texts and --scored")

began = time.perf_counter()
classifier.fit(unlabeled=pool)
print(f"{arguments.setting}: {len(pool)} texts, {time.perf_counter() - began:.0f} s; scored on {len(rows)} rows")
start = PromptClassifier(method=corrections or None, **options)
for name, model in (("zero-shot", start), ("prompted", classifier.prompted_), ("small", classifier)):
    print(f"{name}: {100 * model.set_params(verbose=False).evaluate(rows, labels)['accuracy']:.1f}", flush=True)
