"""Predict from class names with bart-large-mnli. Run it with a Python that has PyTorch, and again to resume.

    python experiments/unfamiliar/bart_peer.py

It uses the zero-shot pipeline of transformers at its defaults. That reads a row once for each class, so only the first
test rows are predicted, and the tasks with long texts or many classes are left out.
"""

import json

from tasks import RESULTS, part
from transformers import pipeline

ROWS = dict.fromkeys(("mpqa", "cr", "subj", "emotion", "acl_arc", "promise_requirements"), 100)


def main() -> None:
    out, classify = RESULTS / "unfamiliar-bart.json", pipeline("zero-shot-classification", "facebook/bart-large-mnli")
    done = json.loads(out.read_text()) if out.exists() else {}
    for task in (task for task in ROWS if task not in done):
        classes = sorted(set(part(task, "train").label))
        names = [label.replace("_", " ") for label in classes]
        results = classify(part(task, "test").text.head(ROWS[task]).tolist(), names, batch_size=len(names))
        done[task] = [names.index(result["labels"][0]) for result in results]
        out.write_text(json.dumps(done) + "\n")


if __name__ == "__main__":
    main()
