"""The options that join several hosts, each of which runs the same command."""

import os
import sys
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import tyro

from jaxprompt.errors import JaxpromptError

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]
Devices: TypeAlias = int | Literal["all"] | None


@dataclass(kw_only=True)
class Hosts:
    distributed: Flag = False
    """Join the other hosts of a TPU pod, or of a Slurm or Open MPI job. JAX asks the cluster where they are."""
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None
    """Join other hosts through this address on the first one. Needs --hosts and --host-index."""
    hosts: int | None = None
    """How many hosts join."""
    host_index: int | None = None
    """Which of them this is, from 0."""

    def connect(self, devices: Devices) -> Devices:
        """Join the hosts if that was asked for, before any other use of JAX. Returns the devices to use."""
        named = self.coordinator, self.hosts, self.host_index
        if not self.distributed and named == (None, None, None):
            return devices
        if devices not in (None, "all"):
            raise JaxpromptError("Hosts that are joined use all their devices. Leave out --devices.")
        if any(value is not None for value in named) and not (
            self.coordinator and self.host_index in range(self.hosts or 0)
        ):
            raise JaxpromptError("Give --coordinator HOST:PORT, --hosts N and --host-index from 0 to N - 1 together.")
        import jax

        try:
            jax.distributed.initialize(
                *named,
                local_device_ids=[] if _has_its_host_alone() else None,  # an empty list hides no device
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
    """Whether Slurm or Open MPI started one process on each host. JAX would give each of those only one GPU."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return False
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
