"""`knn_search` beside FAISS's flat index, and what retrieval adds to a prediction.

python experiments/neighbours.py --faiss-python .venv-torch/bin/python
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from speed.timing import best_time

QUERIES, WIDTH, K = 256, 768, 16


def vectors(keys: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.standard_normal((QUERIES, WIDTH), np.float32), random.standard_normal((keys, WIDTH), np.float32)


def faiss_side(size: int, out: str) -> None:
    import faiss

    queries, keys = vectors(size)
    index = faiss.IndexFlatIP(WIDTH)
    index.add(keys)
    search = partial(index.search, queries, K)
    Path(out).write_text(json.dumps([best_time(search), search()[1].tolist()]))


def searches(faiss_python: str) -> None:
    import jax

    from jaxprompt.functional import knn_search

    for size in (67_000, 670_000):
        with tempfile.NamedTemporaryFile() as file:
            subprocess.run([faiss_python, __file__, "--faiss-side", str(size), file.name], check=True)
            theirs, expected = json.load(file)
        search = partial(jax.jit(knn_search, static_argnums=2), *jax.device_put(vectors(size)), K)
        ours = best_time(lambda search=search: jax.block_until_ready(search()))
        same = np.mean(np.asarray(search()[1]) == expected)
        print(f"{size:,} keys: jaxprompt {ours:.3f} s, FAISS {theirs:.3f} s, {theirs / ours:.2f}x; same {same:.2%}")


def interpolation() -> None:
    from common import MODEL, data_folder

    from jaxprompt import PromptClassifier
    from jaxprompt.data import Dataset, read
    from jaxprompt.data.benchmarks.presets import PRESETS

    task, folder = PRESETS["sst2"], data_folder() / "SST-2"
    texts = [item.fields["text"] for item in Dataset(read(folder / "test.tsv"))][:128]
    options = {"model": MODEL, "template": task.template, "words": task.words, "train_layers": 0, "verbose": False}
    both = [
        PromptClassifier(method=method, **options).fit(folder / "16-13/train.tsv") for method in ("cloze", "retrieval")
    ]
    plain, interpolated = np.min(
        [[best_time(partial(each.predict_proba, texts), 6) for each in both] for _ in range(3)], axis=0
    )
    print(f"Prediction: plain {plain:.2f} s, interpolated {interpolated:.2f} s, {interpolated / plain - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faiss-python", default=sys.executable, help="a Python with faiss-cpu")
    parser.add_argument("--faiss-side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.faiss_side:
        faiss_side(int(arguments.faiss_side[0]), arguments.faiss_side[1])
    else:
        searches(arguments.faiss_python)
        interpolation()
