"""The choice of devices, and the sharding of arrays over them. Neither changes the results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxprompt.models import Params
from jaxprompt.models.config import AnyArray

AXIS = "devices"
STORE_KEYS = "store.keys"
"""The name of the parameter that holds the kNN keys. It is padded so that every device holds equally many rows."""


@dataclass(frozen=True)
class Placement:
    """A set of devices for data parallelism, in which every device takes some of each batch's rows."""

    device_ids: tuple[int, ...] = ()
    """The ids of the devices. An empty tuple means JAX's default device."""
    sharded: bool = False
    """Whether the weights and the optimizer state are also sharded over the devices, as in FSDP."""

    @property
    def size(self) -> int:
        return len(self.device_ids) or 1

    @property
    def mesh(self) -> Mesh:
        return _mesh(self.device_ids)

    @property
    def spans_hosts(self) -> bool:
        return self.size > 1 and self.mesh.is_multi_process

    @property
    def writes_files(self) -> bool:
        """Whether this host should write files. Hosts that work together get one result, so only the first does."""
        return not self.spans_hosts or jax.process_index() == 0

    def whole_rows(self, rows: int) -> int:
        """Round `rows` up to a multiple of the number of devices."""
        return -(-rows // self.size) * self.size

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Return the sharding for a weight. If `sharded` is set, the longest axis that divides evenly is split."""
        axes = [axis for axis, length in enumerate(shape) if self.sharded and length % self.size == 0]
        spec = [*[None] * max(axes, key=shape.__getitem__), AXIS] if axes else []
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def put(self, params: Params) -> Params:
        return {name: self.put_array(name, array) for name, array in params.items()}

    def put_array(self, name: str, array: AnyArray) -> Array:
        """Move the parameter called `name` to the devices, with the sharding that suits it."""
        if self.size == 1:
            return jax.device_put(array, self.mesh.devices[0] if self.device_ids else None, may_alias=True)
        sharding = self.sharding(array.shape)
        if name == STORE_KEYS:
            sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))
            if padding := self.whole_rows(len(array)) - len(array):
                array = np.pad(to_host(array), ((0, padding), (0, 0)))
        if isinstance(array, Array) and array.sharding.is_equivalent_to(sharding, array.ndim):
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, to_host(array).__getitem__)

    def as_weights[Tree](self, tree: Tree) -> Tree:
        """Inside `jit`, constrain every array in `tree` to the sharding of a weight of the same shape."""
        if self.size == 1:
            return tree
        return jax.tree.map(lambda array: lax.with_sharding_constraint(array, self.sharding(array.shape)), tree)

    def by_rows(self, x: Array) -> Array:
        """Inside `jit`, shard the first axis of `x` over the devices."""
        return self._constrain(x, PartitionSpec(AXIS))

    def everywhere(self, x: Array) -> Array:
        """Inside `jit`, replicate `x` on every device, and therefore on every host."""
        return self._constrain(x, PartitionSpec())

    def with_whole_weights(self, layer: Callable[[Params, Array], Array], weights: Params, x: Array) -> Array:
        """Inside `jit`, run one layer, with each device working on its share of the rows.

        Sharded weights are gathered just before the layer runs, and again for the backward pass, so that no device ever
        holds the whole model.
        """
        if not self.sharded:
            return self.by_rows(layer(weights, x))

        def gathering(weights: Params, x: Array) -> Array:
            weights, x = lax.optimization_barrier((self.as_weights(weights), x))
            return self.by_rows(layer(jax.tree.map(self.everywhere, weights), self.by_rows(x)))

        return jax.checkpoint(gathering)(weights, x)

    def over_rows[Tree](self, function: Callable[..., Tree], shared: Any, by_rows: Any) -> Tree:
        """Inside `jit`, call `function(shared, shard, axis_name=...)` on each device's shard of `by_rows`.

        The function must return the same result on every device.
        """
        if self.size == 1:
            return function(shared, by_rows, axis_name=None)
        whole = PartitionSpec()
        return jax.shard_map(
            partial(function, axis_name=AXIS),
            mesh=self.mesh,
            in_specs=(whole, PartitionSpec(AXIS)),
            out_specs=whole,
            check_vma=False,
        )(shared, by_rows)

    def _constrain(self, x: Array, spec: PartitionSpec) -> Array:
        return x if self.size == 1 else lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


def to_host(array: AnyArray) -> np.ndarray:
    """Return the whole array as a NumPy array. If it is sharded over several hosts, every host must call this."""
    if isinstance(array, Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(array, tiled=True)
    return np.asarray(array)


@cache
def _mesh(device_ids: tuple[int, ...]) -> Mesh:
    by_id = {device.id: device for device in jax.devices()}
    return Mesh(np.array([by_id[device_id] for device_id in device_ids]), (AXIS,), axis_types=(AxisType.Auto,))
