"""The commands that run a sweep and report it. Each is one call in `jaxprompt.sweep`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from jaxprompt.cli.hosts import Flag, Hosts
from jaxprompt.cli.imports import Imports
from jaxprompt.errors import JaxpromptError


@dataclass(kw_only=True)
class Sweep(Hosts, Imports):
    """Run the trials of a sweep file on every device, resuming what is unfinished, and print their table."""

    config: Annotated[Positional[Path], tyro.conf.arg(metavar="FILE")]
    """A TOML sweep file."""
    out: str | None = None
    """A folder or a gs:// path for the results."""
    dry_run: Flag = False
    """List the trials, their compilations and their estimated memory, and run nothing."""
    devices: int | None = None
    """How many of this host's devices to use. By default all."""
    together: int | None = None
    """The most trials to train side by side on one device. By default as many as fit, or one on a CPU."""
    checkpoint_seconds: float = 300.0
    """How often an unfinished trial's state is saved."""
    verbose: bool = True
    """Show each trial on standard error as it ends."""

    def run(self) -> None:
        self.connect(None)
        from jaxprompt import sweep

        trials = sweep.run(
            self.config,
            self.out,
            devices=self.devices,
            together=self.together,
            checkpoint_seconds=self.checkpoint_seconds,
            dry_run=self.dry_run,
            verbose=self.verbose,
        )
        if self.dry_run:
            print(trials.drop(columns="error", errors="ignore").to_string(index=False, na_rep="-"))
            distinct = trials.drop_duplicates("trial")
            print(
                f"\n{len(distinct)} distinct trials, {sum(distinct.status == 'done')} of them done. "
                f"{trials.compilation.nunique()} training step(s) to compile, on each device that runs them. "
                f"At most about {trials.gigabytes.fillna(0).max():.2f} GB on a device."
            )
        else:
            print(sweep.report(trials), end="")
        if len(failed := trials[trials.status.isin(["failed", "refused"])]):
            verb = "cannot run" if self.dry_run else "failed. Correct the cause, and run the same command"
            raise JaxpromptError(f"{len(failed)} of {len(trials)} trials {verb}. The first: {failed.error.iloc[0]}")


@dataclass(kw_only=True)
class Report:
    """Print a sweep's means, deviations and paired differences."""

    runs: Annotated[Positional[str], tyro.conf.arg(metavar="FOLDER")]
    """A sweep's --out, finished or not, or its results.jsonl."""
    format: Literal["markdown", "latex", "csv"] = "markdown"
    column: str | None = None
    """The compared setting that runs across the table. By default the last."""
    baseline: str | None = None
    """The value of that setting to take differences from. By default the first."""
    plot: Path | None = None
    """Draw the table in this .png, .svg or .pdf file."""
    tensorboard: Path | None = None
    """Write each trial's losses and dev scores under this folder, for TensorBoard."""

    def run(self) -> None:
        from jaxprompt import sweep

        print(
            sweep.report(self.runs, format=self.format, column=self.column, baseline=self.baseline, plot=self.plot),
            end="",
        )
        if self.tensorboard:
            for trial, history in sweep.histories(self.runs).items():
                history.write_tensorboard(self.tensorboard / trial)
