"""ROUGE with 32 training examples: one prompt, token ensembling, GenPET and a tuned prefix.

python experiments/generation.py scitldr --model google/flan-t5-small --scored 100 --texts 64
"""

import argparse

import numpy as np
from common import data_folder

from jaxprompt import PromptGenerator
from jaxprompt.data import read
from jaxprompt.data.schema.targets import TextPairs

TEMPLATES = {
    "scitldr": [
        "Summarize this abstract in one sentence: {text}",
        "{text} TL;DR:",
        "{text} What does this paper propose? Answer in a sentence.",
    ],
    "e2e": [
        "Write a sentence that describes this restaurant: {text}",
        "Data: {text} A description in English:",
        "{text} Turn these attributes into a sentence.",
    ],
}
SHOTS = 32


def inputs(name: str) -> list[tuple[str, list[str]]]:
    """Each distinct input with its references, shuffled."""
    references: dict[str, list[str]] = {}
    for item in TextPairs(read(data_folder() / name, expect=["ref"]), ("text",), True, None, {}, {}):
        references.setdefault(item.fields["text"], []).extend(item.label)
    pairs = list(references.items())
    return [pairs[at] for at in np.random.default_rng(0).permutation(len(pairs))]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("task", choices=TEMPLATES)
parser.add_argument("--model", default=PromptGenerator.model)
parser.add_argument("--scored", type=int, default=200, help="test inputs")
parser.add_argument("--texts", type=int, default=200, help="GenPET's unlabelled inputs")
parser.add_argument("--steps", type=int)
arguments = parser.parse_args()

# E2E has only its development file here, whose inputs are divided.
pool = inputs("scitldr/train.jsonl" if arguments.task == "scitldr" else "e2e/devset.csv")
train, unlabelled = pool[:SHOTS], [text for text, _ in pool[SHOTS:][: arguments.texts]]
test = (inputs("scitldr/test.jsonl") if arguments.task == "scitldr" else pool[SHOTS + arguments.texts :])[
    -arguments.scored :
]
texts, targets = [text for text, _ in train], [references[0] for _, references in train]
templates = TEMPLATES[arguments.task]


def make(template: str | list[str], **options: object) -> PromptGenerator:
    return PromptGenerator(arguments.model, template, steps=arguments.steps, verbose=False, **options)


def show(name: str, generator: PromptGenerator) -> None:
    report = generator.evaluate(*map(list, zip(*test, strict=True)))
    print(
        f"{arguments.task}, {name}: " + " / ".join(f"{100 * report[f'rouge{kind}']:.1f}" for kind in "12L"), flush=True
    )


show("one prompt, zero-shot", make(templates[0]))
show("one prompt", make(templates[0]).fit(texts, targets))
show("token ensembling", make(templates).fit(texts, targets))
show("GenPET", make(templates, method="genpet").fit(texts, targets, unlabeled=unlabelled))
show("prefix", make(templates[0], method="prefix").fit(texts, targets))
