"""What bfloat16 and int8 cost in accuracy, and how near prediction is to the rate of its matrix products."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import MODEL, task_rows
from speed.timing import best_time

from jaxprompt import PromptClassifier, models, prompts
from jaxprompt.data import Dataset
from jaxprompt.data.benchmarks.presets import find_preset

PRECISIONS = ("float32", "bfloat16", "int8")


def classifier(task: str, **options) -> PromptClassifier:
    preset = find_preset(task)
    return PromptClassifier(MODEL, preset.template, preset.words, verbose=False, **options)


def accuracy() -> None:
    """One model in each precision, with the share of its answers that differ from float32's."""
    for task in ("sst2", "trec", "mr"):
        train, _, test, _ = task_rows(task, scored=1000)
        labels = np.array([str(item.label) for item in Dataset(test, labelled=True)])
        for name in ("zero-shot", "tuned"):
            model = classifier(task)
            if name == "tuned":
                model.fit(train)
            answers = [np.array(model.set_params(precision=own).predict(test), str) for own in PRECISIONS]
            cells = (f"{100 * np.mean(own == labels):.1f} ({100 * np.mean(own != answers[0]):.1f})" for own in answers)
            print(f"| {task} | {name} | {' | '.join(cells)} |", flush=True)


def rates() -> None:
    """A prediction counts only the products of its real tokens, and of the top layer only those at the mask."""
    config = models.locate(MODEL).config
    texts = [item.fields["text"] for item in Dataset(task_rows("sst2")[2])]
    tokens = np.count_nonzero(prompts.encode(MODEL, find_preset("sst2").template, texts).sequences)
    weights = 4 * config.width**2 + 2 * config.width * config.mlp_width
    work = 2 * weights * ((config.depth - 1) * tokens + len(texts))
    for precision in PRECISIONS:
        x, weight = (jnp.ones((rows, config.width), precision) for rows in (768, config.mlp_width))
        multiply = jax.jit(partial(jnp.inner, preferred_element_type="int32" if precision == "int8" else "float32"))

        def products(multiply=multiply, x=x, weight=weight) -> None:
            for _ in range(100):
                multiply(x, weight).block_until_ready()

        limit = 100 * 2 * len(x) * weight.size / best_time(products)
        reached = work / best_time(partial(classifier("sst2", precision=precision).predict, texts), least=3)
        print(f"| {precision} | {limit / 1e9:.0f} | {reached / 1e9:.0f} | {reached / limit:.0%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["accuracy", "rates"])
    {"accuracy": accuracy, "rates": rates}[parser.parse_args().command]()
