"""Ensembles of four templates, the first of which is LM-BFF's, at 16 shots with dev.

python experiments/ensembles.py rules sst2    every rule's accuracy
python experiments/ensembles.py pet sst2      PET's teachers and student
python experiments/ensembles.py speed sst2    prediction with one template and with all
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
from common import MODEL, task_rows
from speed.timing import best_time

from jaxprompt import PromptClassifier
from jaxprompt.data import Dataset
from jaxprompt.data.benchmarks.presets import find_preset
from jaxprompt.strategies.training_data import labelled_rows

PAIR = "{text|tokens:240|drop_punctuation}"
OTHER_TEMPLATES = {
    "sst2": ["{text} All in all, it was {mask}.", "Just {mask}! {text}", "{text} A {mask} film."],
    "trec": ["{mask} question: {text}", "{text} The answer is a {mask}.", "[ Category: {mask} ] {text}"],
    "rte": [
        PAIR + ". {mask}, I think {text_pair|lower_first}",
        "{text_pair|drop_punctuation}? {mask}, " + PAIR,
        PAIR + ". Is it true that {text_pair|drop_punctuation|lower_first}? {mask}.",
    ],
}


def rules() -> None:
    """The rules that weigh one tuned model's templates share its fit."""
    fitted = PromptClassifier(method="ensemble:rule=accuracy", **options).fit(train, dev=dev)
    ensemble = fitted.predictor_
    checked, scored = (
        labelled_rows(Dataset(own, ensemble.fields, labelled=True), fitted.classes_) for own in (dev, test)
    )
    on_dev, on_test = ensemble.member_logits(checked.rows), ensemble.member_logits(scored.rows)
    each = 100 * (on_test.argmax(axis=2) == scored.labels).mean(axis=1)
    print(f"members: {each.round(1)}, mean {each.mean():.1f}", flush=True)
    likelihoods = np.stack([member.input_log_probs(scored.rows) for member in ensemble.members])
    for rule in ("uniform", "top-k", "accuracy", "learned", "input", "vote"):
        found = []
        for form in ("log-linear", "mixture"):
            settings = replace(ensemble.settings, rule=rule, form=form)
            weights = ensemble.weights if rule == "accuracy" else np.ones(len(each))
            if rule in ("top-k", "learned", "input"):
                weights = settings.choose_weights(
                    (on_dev.argmax(axis=2) == checked.labels).mean(axis=1), on_dev, checked.labels
                )
            logits = settings.combine(on_test, weights, likelihoods if rule == "input" else None)
            found.append(f"{form} {100 * np.mean(logits.argmax(axis=1) == scored.labels):.1f}")
        print(f"{rule}: {', '.join(found)}", flush=True)
    show(
        "soft, with the backbone frozen",
        PromptClassifier(method="ensemble:rule=soft", steps=32, **options).fit(train, dev=dev),
    )


def pet() -> None:
    texts = [dict(zip(pool.fields, record.cells, strict=False)) for record in pool.records[: arguments.texts]]
    fitted = PromptClassifier(method=f"pet:{arguments.settings}", **options).fit(train, dev=dev, unlabeled=texts)
    show("teachers", fitted.teachers_)
    show("student", fitted)


def speed() -> None:
    def seconds(template: str | list[str]) -> float:
        classifier = PromptClassifier(**options | {"template": template})
        classifier.predict(test)
        return best_time(partial(classifier.predict, test), 5)

    alone, together = list(map(seconds, options["template"])), seconds(options["template"])
    print(f"alone: {np.round(alone, 2)} s; together: {together:.2f} s, {together / np.mean(alone):.2f}x their mean")


def show(name: str, classifier: PromptClassifier) -> None:
    report = classifier.set_params(verbose=False).evaluate(test)
    each = 100 * np.array([own["score"] for own in report.get("members", [])])
    members = f"; members {each.round(1)}, mean {each.mean():.1f}" if len(each) else ""
    print(f"{name}: {100 * report['accuracy']:.1f}{members}", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("experiment", choices=("rules", "pet", "speed"))
parser.add_argument("task", choices=OTHER_TEMPLATES)
parser.add_argument("--model", default=MODEL)
parser.add_argument("--split", type=int, default=13)
parser.add_argument("--scored", type=int, help="score a fixed sample of so many test rows")
parser.add_argument("--texts", type=int, default=500, help="PET's unlabelled ones")
parser.add_argument("--settings", default="", help="PET's, as in generations=3")
arguments = parser.parse_args()

preset, (train, dev, test, pool) = (
    find_preset(arguments.task),
    task_rows(arguments.task, arguments.split, arguments.scored),
)
templates = [preset.template, *OTHER_TEMPLATES[arguments.task]]
options = {"model": arguments.model, "template": templates, "words": preset.words, "verbose": False}
print(f"{arguments.experiment} on {arguments.task}, split {arguments.split}")
{"rules": rules, "pet": pet, "speed": speed}[arguments.experiment]()
