"""How far five float32 steps of a real model differ from one device's, on other devices and in a batch of trials.

    python experiments/devices.py

The devices are simulated on the CPU, and the two hosts are processes joined over loopback.
"""

import os
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
from common import SMALL_MODEL, data_folder

from jaxprompt import PromptClassifier, sweep
from jaxprompt.data import Dataset, read

OPTIONS = {"model": SMALL_MODEL, "precision": "float32", "steps": 5, "batch_size": 7, "train_layers": 2}
WORDS = {"0": "terrible", "1": "great"}
TRAIN = data_folder() / "SST-2/16-13/train.tsv"
TEXTS = [item.fields["text"] for item in Dataset(read(data_folder() / "SST-2/16-13/dev.tsv"))][:21]


def on_devices(method: str, **placement: object) -> np.ndarray:
    return (
        PromptClassifier(method=method, words=WORDS, verbose=False, **OPTIONS, **placement)
        .fit(TRAIN)
        .predict_proba(TEXTS)
    )


def on_two_hosts(method: str) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "jaxprompt", "fit", TRAIN, "--out", out, "--method", method, "--no-verbose"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        command += ["--words", *map("=".join, WORDS.items()), "--coordinator", address, "--hosts", "2", "--host-index"]
        environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}
        hosts = [subprocess.Popen([*command, index], env=environment, stdout=subprocess.DEVNULL) for index in "01"]
        if any([host.wait() for host in hosts]):  # noqa: C419 (both must end)
            raise SystemExit("A host failed.")
        return PromptClassifier.load(out, devices=1).predict_proba(TEXTS)


def last_losses(method: str, together: int) -> np.ndarray:
    config = OPTIONS | {"task": "sst2", "method": method, "split_seeds": [13], "seed": [0, 1], "test_rows": 8}
    with tempfile.TemporaryDirectory() as out:
        return sweep.run(config, out, devices=1, together=together, verbose=False).last_loss.to_numpy()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Method | 3 devices | 8 devices | 8, sharded | 2 hosts | Batched trials' fifth loss |\n" + "|---" * 6 + "|")
    for method in ("cloze", "supcon", "retrieval"):
        alone = on_devices(method, devices=1)
        spread = [on_devices(method, **own) for own in ({"devices": 3}, {"devices": 8}, {"shard": True})]
        gaps = [np.abs(found - alone).max() for found in (*spread, on_two_hosts(method))]
        gaps.append(np.abs(last_losses(method, 2) - last_losses(method, 1)).max())
        print(f"| `{method}` | {' | '.join(f'{gap:.0e}' for gap in gaps)} |", flush=True)
