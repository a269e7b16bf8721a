"""The options for running on several hosts, each of which runs the same command."""

import os
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxprompt.errors import JaxpromptError

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]
type Devices = int | Literal["all"] | None


@dataclass(kw_only=True)
class Hosts:
    distributed: Flag = False
    """Run together with the other hosts of a TPU pod, or of a Slurm or Open MPI job. JAX detects them itself."""
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None
    """The address on the first host through which the hosts connect. It needs --hosts and --host-index."""
    hosts: int | None = None
    """The total number of hosts."""
    host_index: int | None = None
    """The index of this host, counted from 0."""

    def connect(self, devices: Devices) -> Devices:
        """Connect to the other hosts if the options ask for it, and return the `devices` option to use.

        This must be called before any other use of JAX.
        """
        named = self.coordinator, self.hosts, self.host_index
        if not self.distributed and named == (None, None, None):
            return devices
        if devices not in (None, "all"):
            raise JaxpromptError("A run on several hosts uses all their devices. Leave out --devices.")
        if any(value is not None for value in named) and not (
            self.coordinator and self.host_index in range(self.hosts or 0)
        ):
            raise JaxpromptError("Give --coordinator HOST:PORT, --hosts N and --host-index from 0 to N - 1 together.")
        import jax

        try:
            jax.distributed.initialize(
                *named,
                local_device_ids=[] if _has_its_host_alone() else None,  # an empty list keeps every device visible
                cluster_detection_method="deactivate" if self.coordinator else None,
            )
        except (ValueError, RuntimeError) as error:
            raise JaxpromptError(
                f"The other hosts could not be joined ({error}). Outside a cluster, give --coordinator."
            ) from None
        print(
            f"Joined as process {jax.process_index() + 1} of {jax.process_count()}, with {jax.local_device_count()} "
            f"of the {jax.device_count()} devices ({jax.local_devices()[0].device_kind}).",
            file=sys.stderr,
        )
        return "all"


def _has_its_host_alone() -> bool:
    """Return whether Slurm or Open MPI started exactly one process on each host.

    By default, JAX would give such a process only one of its host's GPUs.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return False
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
