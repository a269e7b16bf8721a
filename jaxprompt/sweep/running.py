"""Runs a whole sweep: plans the trials, spreads the unfinished ones over the devices, and gathers the results."""

import itertools
import os
import platform
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from importlib.metadata import version
from numbers import Real
from typing import Any

import jax
import orbax.checkpoint as ocp
import pandas as pd

from jaxprompt import __version__
from jaxprompt.engine.placement import Placement
from jaxprompt.errors import JaxpromptError
from jaxprompt.options import Options, check_count
from jaxprompt.predictors.placing import choose_devices
from jaxprompt.progress import progress_bar, say
from jaxprompt.sweep import results
from jaxprompt.sweep.folder import SweepFolder
from jaxprompt.sweep.grid import read_grid
from jaxprompt.sweep.scheduling import TrialBatch, TrialGroup, schedule
from jaxprompt.sweep.specs import Entry, Spec, resolve
from jaxprompt.sweep.worker import Result, Worker, failure

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers", "scikit-learn")
_LONGEST_WAIT_MS = 20 * 24 * 3600 * 1000
_meetings = itertools.count()


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    devices: int | None = None,
    together: int | None = None,
    checkpoint_seconds: float = 300.0,
    dry_run: bool = False,
    verbose: bool = True,
) -> pd.DataFrame:
    """Run every trial of a sweep that has not already finished in `out`.

    To use several hosts, call `jax.distributed.initialize` and then this function, with the same `out`, on every host.
    The trials are divided among the hosts.

    Args:
        config: a TOML sweep file, or a dictionary with the same structure.
        out: a folder or a `gs://` path for the results. It is optional only for a dry run.
        devices: the number of this host's devices to use. The default is the sweep file's `devices`, or else all.
        together: the maximum number of trials to train side by side on one device. The default is as many as fit in
            memory, or one on a CPU.
        checkpoint_seconds: the number of seconds between checkpoints of an unfinished trial.
        dry_run: run nothing, and only list each trial with its compilation group and estimated memory.
        verbose: print progress, and each trial as it ends, on standard error.

    Returns:
        A DataFrame with one row for each grid point. Unless this is a dry run, it is the same as that of `load`.

    Example:
        `results = sweep.run("sweep.toml", "runs/")`
    """
    if together is not None:
        check_count("together", together, 1, 1024)
    if not (isinstance(checkpoint_seconds, Real) and checkpoint_seconds >= 0):
        raise JaxpromptError(f"checkpoint_seconds must be a number of at least 0, not {checkpoint_seconds!r}.")
    grid, folder = read_grid(config), None if out is None else SweepFolder(out)
    if folder:
        folder.check_destination()
    elif not dry_run:
        raise JaxpromptError("A sweep needs a folder for its results. Give --out (in Python, out=).")
    wanted = grid.devices if devices is None else devices
    device_ids = choose_devices(Options(devices=None if wanted == "all" else wanted))
    entries = resolve(grid)
    by_trial = {entry.line["trial"]: entry for entry in entries}
    specs = {trial: entry.spec for trial, entry in by_trial.items() if isinstance(entry.spec, Spec)}
    hosts, host = (1, 0) if dry_run else (jax.process_count(), jax.process_index())
    done = (
        {trial for trial, result in folder.results(by_trial).items() if result["status"] == "done"} if folder else set()
    )
    groups, refused = schedule(specs, done, len(device_ids), together, hosts, host)
    refused |= {trial: entry.spec for trial, entry in by_trial.items() if isinstance(entry.spec, JaxpromptError)}
    if dry_run or folder is None:
        return _forecast(entries, groups, refused, done, len(device_ids))

    versions = {
        "jaxprompt": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
    }

    def record(trial: str, result: Result) -> None:
        about = {"config": by_trial[trial].config, "versions": versions, "device": jax.local_devices()[0].device_kind}
        if history := result.pop("history", None):
            folder.record_history(trial, history)
        folder.record(trial, result | about | {"host": host})
        if result["status"] == "done":
            folder.drop_checkpoints({trial})

    common = {"compare": grid.compare, "tune": grid.tune, "note": grid.note}
    plan: dict[str, Any] = {"common": common, "lines": [entry.line for entry in entries]}
    if host == 0:
        folder.begin(plan)
        folder.drop_checkpoints(done)
        causes = Counter[str]()
        for trial in refused.keys() - done:
            record(trial, result := failure(refused[trial]))
            causes[result["error"]] += 1
        for cause, count in sorted(causes.items()):
            say(verbose, f"{count} trial(s) cannot run: {cause}")
    _meet_other_hosts()
    if hosts > 1 and not folder.holds(plan["lines"]):
        raise JaxpromptError(
            f"The hosts must share {folder.path}, and have the same sweep file, data, model and hardware. "
            "Use a gs:// path or a shared disk."
        )

    pending = [trial for group in groups for trial in group.pending]
    say(
        verbose,
        f"{len(done)} of {len(by_trial)} trials are done. Running {len(pending)} on {len(device_ids)} device(s).",
    )
    with progress_bar(verbose, "Sweep", len(pending), "trial", miniters=0, smoothing=0) as bar:

        def finished(trial: str, result: Result) -> None:
            record(trial, result)
            bar.update()
            if verbose:
                bar.write(_outcome(by_trial[trial].line, grid.compare + grid.tune, result), file=sys.stderr)

        for sharded, device_sets in ((False, [(device_id,) for device_id in device_ids]), (True, [device_ids])):
            queue = [job for group in groups if group.sharded == sharded for job in group.batches()]
            placements = [Placement(ids, sharded) for ids in device_sets]
            _work(queue, placements, folder, checkpoint_seconds, finished, partial(bar.update, 0))

    _meet_other_hosts()
    lines = results.collect(folder, plan)
    if host == 0 and folder.holds(plan["lines"]):  # false if another sweep has since started in the folder
        folder.gather(lines)
    _meet_other_hosts()
    return pd.DataFrame(lines)


class _Stopped(BaseException):
    """Stops a worker thread after an interrupt, or after another thread has failed, for example to write a result."""


def _work(
    queue: Sequence[TrialBatch],
    placements: Sequence[Placement],
    folder: SweepFolder,
    checkpoint_seconds: float,
    finished: Callable[[str, Result], None],
    show_life: Callable[[], object],
) -> None:
    """Run the queue's batches, with one thread for each placement.

    Threads are enough, because JAX releases the GIL while it computes.
    """
    if len(placements) > 1:  # start the longest jobs first, so that no device is left running alone at the end
        queue = sorted(queue, key=lambda job: -job.group.cost * job.group.together)
    waiting, left = deque(queue), Counter(job.group for job in queue)
    stop, lock = threading.Event(), threading.Lock()

    def tick(_: object = None) -> None:
        if stop.is_set():
            raise _Stopped
        with lock:
            show_life()

    def take() -> TrialBatch | None:
        tick()
        with lock:
            return waiting.popleft() if waiting else None

    def serve(placement: Placement) -> None:
        worker = Worker(placement, folder, checkpoint_seconds, tick)
        for job in iter(take, None):
            for trial, result in worker.run(job, job.group.together):
                with lock:
                    finished(trial, result)
            with lock:
                left[job.group] -= 1
                if not left[job.group]:
                    job.group.release()

    with ThreadPoolExecutor(len(placements)) as pool:
        try:
            ended, _ = wait([pool.submit(serve, placement) for placement in placements], return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in ended:
        future.result()


def _meet_other_hosts() -> None:
    """Wait until every host has reached this call."""
    ocp.multihost.get_barrier_sync_fn()(key=f"jaxprompt-sweep-{next(_meetings)}", timeout_ms=_LONGEST_WAIT_MS)


def _outcome(line: Mapping[str, Any], axes: Sequence[str], result: Result) -> str:
    """Return the progress line of a trial that has ended.

    The test score is left out, so that someone who watches the sweep cannot make choices based on it.
    """
    name = " ".join(f"{key}={line[key]!r}" for key in dict.fromkeys(["task", *axes, "split_seed"]))
    if result["status"] == "failed":
        return f"{name} failed: {result['error']}"
    dev = "" if result["dev_score"] is None else f"dev {result['dev_score']:.3f}, "
    return f"{name}: {dev}{result['seconds']:.1f} s"


def _forecast(
    entries: Sequence[Entry],
    groups: Sequence[TrialGroup],
    refused: Mapping[str, Exception],
    done: set[str],
    devices: int,
) -> pd.DataFrame:
    """Return the table of a dry run: each trial's status, compilation group and estimated memory."""
    facts: dict[str, Result] = {trial: {"status": "refused", "error": str(error)} for trial, error in refused.items()}
    numbers = itertools.count(1)
    for group in groups:
        trains = group.training is not None
        size = group.footprint and group.footprint.total(group.together) / (devices if group.sharded else 1)
        shared = {
            "compilation": next(numbers) if trains else None,
            "together": group.together,
            "gigabytes": size and round(size / 1e9, 2),
        }
        facts |= {trial: {"status": "done" if trial in done else "pending", **shared} for trial in group.specs}
    hidden = ("metric", "scored_on", "stand_ins", "seen_test_rows")
    lines = [{key: value for key, value in entry.line.items() if key not in hidden} for entry in entries]
    table = pd.DataFrame([line | facts[line["trial"]] for line in lines])
    counts = ["compilation", "together"]
    return table.reindex(columns=list(dict.fromkeys([*table, *counts, "gigabytes"]))).astype(
        dict.fromkeys(counts, "Int64")
    )
