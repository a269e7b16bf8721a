"""Retrieval with no labels on MR: 1,000 unlabelled training texts make the store.

python experiments/zero_shot_retrieval.py held-out   # accuracy by temperature, on 500 other training rows
python experiments/zero_shot_retrieval.py test       # the defaults beside plain zero-shot
"""

import sys

import jax
import numpy as np
from accuracy import unused_rows
from tasks import MODEL, TASKS, data_folder

from jaxprompt import PromptClassifier
from jaxprompt import functional as F
from jaxprompt.methods.retrieval import STORE_KEYS, keys_and_logits

task, pool = TASKS["mr"], unused_rows("mr")
options = {"model": MODEL, "template": task.template, "words": task.words, "verbose": False}
classifier = PromptClassifier(method="retrieval", **options).fit(unlabeled=[row["text"] for row in pool[500:1500]])

if sys.argv[1:] == ["test"]:
    for name, each in (("plain", PromptClassifier(**options)), ("retrieval", classifier)):
        print(f"{name}: {100 * each.evaluate(data_folder() / 'mr/test.csv')['accuracy']:.1f}", flush=True)
else:
    learner, gold = classifier.learner_, np.array([int(row["label"]) for row in pool[:500]])
    queries, logits = np.split(learner.run(learner.examples(pool[:500]), keys_and_logits), [-2], axis=1)
    print(
        f"plain: {100 * np.mean(logits.argmax(1) == gold):.1f}; share stored as positive: {learner.memory.labels.mean()}"
    )
    for k in (16, 64, 256):
        scores, found = F.knn_search(queries, learner.memory.arrays[STORE_KEYS], k)
        for temperature in (1, 3, 10, 30, 100):
            votes = F.knn_log_probs(scores / temperature, learner.memory.labels[found], 2)
            mixed = F.knn_interpolate(jax.nn.log_softmax(logits), votes, 0.7)
            print(f"k {k}, temperature {temperature}: {100 * np.mean(mixed.argmax(1) == gold):.1f}")
