"""Retrieval with no labels on MR: 1,000 unlabelled training texts make the store.

python experiments/zero_shot_retrieval.py held-out   # accuracy by setting, on 500 other training rows
python experiments/zero_shot_retrieval.py test       # the defaults beside plain zero-shot
"""

import sys
from itertools import product

import jax
import numpy as np
from accuracy import unused_rows
from tasks import MODEL, TASKS, data_folder

from jaxprompt import PromptClassifier
from jaxprompt import functional as F
from jaxprompt.methods.retrieval import Retrieval, keys_and_logits

task, pool = TASKS["mr"], unused_rows("mr")
options = {"model": MODEL, "template": task.template, "words": task.words, "verbose": False}
classifier = PromptClassifier(method="retrieval", **options)

if sys.argv[1:] == ["test"]:
    classifier.fit(unlabeled=pool[500:1500])
    for name, each in (("plain", PromptClassifier(**options)), ("retrieval", classifier)):
        print(f"{name}: {100 * each.evaluate(data_folder() / 'mr/test.csv')['accuracy']:.1f}", flush=True)
else:
    learner, gold = classifier.fit(unlabeled=pool[:2]).learner_, np.array([int(row["label"]) for row in pool[:500]])
    queries, logits = np.split(learner.run(learner.examples(pool[:500]), keys_and_logits), [-2], axis=1)
    keys, stored_logits = np.split(learner.run(learner.examples(pool[500:1500]), keys_and_logits), [-2], axis=1)
    print(f"plain: {100 * np.mean(logits.argmax(1) == gold):.1f}")
    scores, found = F.knn_search(queries, keys, 256)
    for centre, temperature in product((False, True), (1, 3, 10, 30)):
        votes = F.knn_log_probs(scores / temperature, Retrieval(centre=centre).pseudo_labels(stored_logits)[found], 2)
        mixed = F.knn_interpolate(jax.nn.log_softmax(logits), votes, 0.7)
        print(f"centre {centre}, temperature {temperature}: {100 * np.mean(mixed.argmax(1) == gold):.1f}")
