"""The benchmark's work on jaxprompt's engine."""

import json
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from timing import best_time

from jaxprompt import models
from jaxprompt.engine import hardware
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.prediction import for_prediction, predict
from jaxprompt.engine.training.batch_plan import plan_batches, plan_layout
from jaxprompt.engine.training.loop import train_together
from jaxprompt.engine.training.objective import Labelled, Objective, Stage, Term
from jaxprompt.engine.training.recipe import short_recipe
from jaxprompt.engine.training.run import Trial
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead
from jaxprompt.methods.supcon import PROJECTION, PROJECTION_BIAS, Contrast
from jaxprompt.prompts.encoding import Prompt

work = json.loads(Path(sys.argv[1]).read_text())
config = models.Config()
params = models.read_backbone(models.locate(work["model"])).params if work["model"] else models.random_params(config)
params |= {WORD_IDS: jnp.array(work["word_ids"]), WORD_WEIGHTS: jnp.eye(2)[None]}
params |= {PROJECTION: 0.02 * jax.random.normal(jax.random.key(0), (768, 768)), PROJECTION_BIAS: jnp.zeros(768)}
examples = {
    name: [(Prompt(ids, [ids.index(work["mask"])]),) for ids in work[name]]
    for name in ("train", "views", "short", "long")
}

labels = np.array(work["labels"])
cloze = Objective.classifying(Labelled(examples["train"], labels))
both_views = Labelled([one + two for one, two in zip(examples["train"], examples["views"], strict=True)], labels)
contrast = Stage((Term(Contrast(0.07), both_views.visit),))
supcon = replace(cloze, stages=(contrast, *cloze.stages), added=dict.fromkeys([PROJECTION, PROJECTION_BIAS], 2e-5))


def time_training(network: Network, objective: Objective, steps: int, together: int = 1) -> dict[str, float]:
    """A step's time is for one trial, and leaves out the first call, which compiles. A fit's time includes it."""
    recipe = replace(short_recipe(32, config.depth, train_layers="all", steps=steps), check_every=steps)
    marks, began = {}, time.perf_counter()
    plans = [plan_batches(objective, recipe, seed, None) for seed in range(together)]
    train_together(
        network,
        [Trial(params, objective, recipe, plan) for plan in plans],
        plan_layout(network, plans, recipe, len(work["word_ids"])),
        progress=lambda history: marks.setdefault(len(history.losses), time.perf_counter()),
    )
    # The last mark includes the final check, which compiles a prediction.
    (done, first), *_, (total, last), (_, ended) = marks.items()
    return {"step": (last - first) / (total - done) / together, "fit": ended - began}


results = {"default": hardware.fastest_precision()}
results["system"] = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, default precision {results['default']}"
for precision in ("float32", "bfloat16"):
    network = Network(config, WordHead(), precision)
    results[precision], ready = time_training(network, cloze, work["steps"]), for_prediction(params, precision)
    if precision in ("float32", results["default"]):
        results[precision]["SupCon step"] = time_training(network, supcon, work["supcon_steps"] + 1)["step"]
        results[precision]["trial-step"] = time_training(network, cloze, work["supcon_steps"], work["together"])["step"]
    for name in ("short", "long"):
        results[precision][f"predict {name}"] = best_time(partial(predict, network, ready, examples[name]))
results["logits"] = predict(Network(config, WordHead()), params, examples["short"][:16]).tolist()
print(json.dumps(results))
