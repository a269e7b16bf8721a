"""Times one system's fit and prediction. Its work is the JSON file that the first argument names."""

import json
import resource
import sys
import time
from pathlib import Path

WORK = json.loads(Path(sys.argv[1]).read_text())


def report(predict, **notes) -> None:
    """To be called when the model is saved. The fit's time runs from before this process started."""
    notes["fit_seconds"] = time.time() - WORK["began"]
    notes["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    began = time.perf_counter()
    probabilities = predict()
    print(json.dumps(notes | {"predict_seconds": time.perf_counter() - began, "probabilities": probabilities.tolist()}))
