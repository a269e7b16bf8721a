"""The commands that run a sweep and report its results. Both are thin wrappers around `jaxprompt.sweep`."""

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
    """Run the unfinished trials of a sweep file on all devices, and print a table of the results."""

    config: Annotated[Positional[Path], tyro.conf.arg(metavar="FILE")]
    """A TOML sweep file."""
    out: str | None = None
    """A folder or a gs:// path for the results."""
    dry_run: Flag = False
    """Run nothing, and only list each trial with its compilation group and estimated memory."""
    devices: int | None = None
    """The number of this host's devices to use. The default is the sweep file's setting, or else all."""
    together: int | None = None
    """The maximum number of trials to train side by side on one device. The default is as many as fit in memory, or one
    on a CPU."""
    checkpoint_seconds: float = 300.0
    """The number of seconds between checkpoints of an unfinished trial."""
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
            shown = trials.drop(columns="error", errors="ignore").astype(object)
            print(shown.where(shown.notna(), "-").to_string(index=False))
            distinct = trials.drop_duplicates("trial")
            print(
                f"\n{len(distinct)} distinct trials, {sum(distinct.status == 'done')} of them done. "
                f"{trials.compilation.nunique()} training step(s) to compile, on each device that runs them. "
                f"At most about {trials.gigabytes.fillna(0).max():.2f} GB on a device."
            )
            if unknown := sum(distinct.gigabytes.isna() & (distinct.status != "refused")):
                print(f"These estimates leave out {unknown} trial(s), whose methods do more than tune one model.")
        else:
            print(sweep.report(trials), end="")
        if len(failed := trials[trials.status.isin(["failed", "refused"])]):
            verb = "cannot run" if self.dry_run else "failed. Correct the cause, and run the same command"
            raise JaxpromptError(f"{len(failed)} of {len(trials)} trials {verb}. First error: {failed.error.iloc[0]}")


@dataclass(kw_only=True)
class Report:
    """Print a sweep's mean scores, standard deviations and paired differences."""

    runs: Annotated[Positional[str], tyro.conf.arg(metavar="FOLDER")]
    """The --out folder of a sweep (finished or not), or its results.jsonl."""
    format: Literal["markdown", "latex", "csv"] = "markdown"
    """The table's format. Markdown and LaTeX show scores out of 100, and CSV shows fractions."""
    column: str | None = None
    """The compared setting whose values are the table's columns. The default is the last one."""
    baseline: str | None = None
    """The value of that setting from which differences are taken. The default is the first one."""
    plot: Path | None = None
    """Plot the results in this .png, .svg or .pdf file."""
    tensorboard: Path | None = None
    """Write each trial's losses and dev scores under this folder, for TensorBoard."""

    def run(self) -> None:
        from jaxprompt import sweep

        if self.tensorboard:
            for trial, history in sweep.histories(self.runs).items():
                history.write_tensorboard(self.tensorboard / trial)
        print(
            sweep.report(self.runs, format=self.format, column=self.column, baseline=self.baseline, plot=self.plot),
            end="",
        )
