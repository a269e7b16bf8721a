"""One cell of the wide benchmark, through jaxprompt's public interface."""

import json
import sys
import time
from pathlib import Path

from timing import best_time

import jaxprompt

work, report = json.loads(Path(sys.argv[1]).read_text()), {}
options = {"model": work["model"], "template": work["template"], "words": dict(enumerate(work["words"]))}
options |= {"precision": work["precision"], "verbose": False} | work.get("options", {})
model = getattr(jaxprompt, jaxprompt.KINDS[work.get("kind", "classifier")])(**options)

if "train" in work:
    for name in ("fit", "refit")[: 1 + work.get("twice", False)]:
        began = time.perf_counter()
        model.fit(work["train"], **({"unlabeled": work["unlabeled"]} if work.get("unlabeled") else {}))
        report[name] = time.perf_counter() - began

if texts := work.get("texts"):
    predict = getattr(model, "predict_proba", model.predict)
    calls, found = [[text] for text in texts] if work.get("singly") else [texts], []
    report["predict"] = best_time(lambda: found.append([row for call in calls for row in predict(call)]), 10, least=2)
    if "times" in work:
        report["more"] = best_time(lambda: predict(texts * work["times"]), 0, least=2)
    elif "train" not in work:
        report["found"] = [row.tolist() for row in found[-1]]
print(json.dumps(report))
