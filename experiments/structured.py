"""Entities, facts, class names and domains on real models. Each command prints the rows of one table."""

import argparse
import csv
import time

import numpy as np
from common import data_folder

from jaxprompt import EntityTagger, FactProbe, PromptClassifier
from jaxprompt.data import read

TOPICS = ("society,religion", "science", "health", "education,school", "computers,computer")
TOPICS += ("sports", "business", "entertainment,music,movie", "family", "politics,government")


def some(rows: list, count: int) -> list:
    return [rows[at] for at in np.random.default_rng(0).permutation(len(rows))[:count]]


def records(name: str) -> list[dict]:
    table = read(data_folder() / name, annotated=True)
    return [dict(zip(table.columns, cells, strict=False)) for _, cells in table.records()]


def ner(size: int, scored: int) -> None:
    train, test = (records(f"wnut17/{name}") for name in ("wnut17train.conll", "emerging.test.annotated"))
    tagger, began = EntityTagger().fit(some(train, size)), time.perf_counter()
    report = tagger.evaluate(some(test, scored))
    figures = " | ".join(f"{100 * report[key]:.1f}" for key in ("precision", "recall", "f1"))
    print(f"| {figures} | {(time.perf_counter() - began) / report['n']:.2f} s a sentence |")


def facts(size: int, scored: int) -> None:
    folder = data_folder() / "lama-trex"
    manual = {row["relation"]: row["template"] for row in records("lama-trex/relations.jsonl")}
    for relation in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        train, test = (records(f"lama-trex/{relation}/{part}.jsonl") for part in ("train", "test"))
        prompts = [manual[relation], folder / relation / "lpaqa_mine.jsonl"]
        probes = [FactProbe(template=manual[relation])] + [
            FactProbe(template=prompts, method=method).fit(some(train, size))
            for method in ("ensemble:rule=top-k", None)
        ]
        scores = (100 * probe.evaluate(some(test, scored))["p_at_1"] for probe in probes)
        print(f"| {relation} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


def topics(size: int, scored: int) -> None:
    """LOTClass learns only from the texts that have a class's words, so it gets six times as many as the others."""
    with (data_folder() / "yahoo/test_sample.tsv").open(newline="") as file:
        rows = some(list(csv.DictReader(file, delimiter="\t")), scored + size)
    test, texts = rows[:scored], [row["sentence"] for row in rows[scored:]]
    words = {label: own.split(",") for label, own in enumerate(TOPICS)}
    procedures = "lotclass:least=5,epochs=0.25", "cotrain:rounds=2,epochs=2"
    for method in ("cloze", "calibrate", "kpt:wordnet=true", "retrieval", *procedures):
        classifier = PromptClassifier(template="A {mask} question: {text}", words=words, method=method)
        if method not in ("cloze", "calibrate"):
            classifier.fit(unlabeled=texts if method == procedures[0] else texts[: size // 6])
        print(f"| `{method}` | {100 * classifier.evaluate(test)['accuracy']:.1f} |", flush=True)


def domains(size: int, scored: int) -> None:
    """MNLI's matched genres are the sources, and its mismatched ones are held out."""

    def pairs(*names: str) -> list[dict]:
        keys = {"text": "sentence1", "text_pair": "sentence2", "label": "gold_label", "domain": "genre"}
        return [{key: row[own] for key, own in keys.items()} for name in names for row in records(f"MNLI/{name}.tsv")]

    train = some(pairs(*(f"16-{seed}/train" for seed in (13, 21, 42, 87, 100))), size)
    test, words = some(pairs("test_mismatched_sample"), scored), {row["label"]: row["label"] for row in train}
    plain = {"template": "text: {text} text_pair: {text_pair} {mask}", "words": words, "learning_rate": 3e-4}
    for name, options in (("plain", plain), ("`pada`", {"method": "pada"})):
        classifier = PromptClassifier("google-t5/t5-base", **options).fit(train)
        print(f"| {name} | {100 * classifier.evaluate(test)['accuracy']:.1f} |", flush=True)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (ner, facts, topics, domains)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--size", type=int, default=1000, help="the most rows to learn from")
    parser.add_argument("--scored", type=int, default=500, help="the most test rows")
    arguments = parser.parse_args()
    commands[arguments.command](arguments.size, arguments.scored)
