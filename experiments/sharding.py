"""What the compiler says each of eight devices holds, in a training step on all layers of 3 billion parameters.

    python experiments/sharding.py

Only shapes are compiled, so this needs neither the weights nor the memory.
"""

import jax
import numpy as np

from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.batch_plan import Layout
from jaxprompt.engine.training.batching import step_shape
from jaxprompt.engine.training.footprint import footprint
from jaxprompt.engine.training.objective import classification_loss
from jaxprompt.engine.training.step import Steps, initial_state, training_steps
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead
from jaxprompt.models import Config
from jaxprompt.models.transformer import parameter_shapes
from jaxprompt.prompts.encoding import Prompt
from jaxprompt.prompts.packing import pack, place


def analyse(config: Config, placement: Placement) -> None:
    network, examples = Network(config, WordHead(), placement=placement), [(Prompt([5] * 64, [0]),)] * 8
    shape = step_shape([examples], True, placement)
    batch = pack(examples, range(8), place([64] * 8, shape.length), shape)
    steps = jax.tree.map(lambda part: np.stack([part]), Steps(0, np.ones(1, np.float32), ((batch, np.arange(8) % 2),)))
    weights = {name: jax.ShapeDtypeStruct(own, np.float32) for name, own in parameter_shapes(config).items()}
    state = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement.sharding(leaf.shape)),
        jax.eval_shape(lambda weights: initial_state(weights, 1, Placement()), weights),
    )
    head = {WORD_IDS: np.arange(2), WORD_WEIGHTS: np.eye(2, dtype=np.float32)[None]}
    arguments = state, head, dict.fromkeys(weights, np.float32(1e-5)), steps, 1, np.zeros(2, np.uint32)
    memory = training_steps.lower(network, ((classification_loss,),), *arguments).compile().memory_analysis()

    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    held, working = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    # The estimate also counts the best copy so far, which a step does not see.
    estimate = footprint(network, "all", 1, Layout((shape,), True, None, 0)).each - whole / 3
    print(
        f"{whole / 12e9:.2f}B parameters on {placement.size} device(s): weights and moments are {whole / 1e9:.2f} GB. "
        f"Each device holds {held / 1e9:.2f} GB of them (1/{whole / held:.2f}), and {working / 1e9:.2f} GB of working "
        f"memory. A dry run's estimate of the two is {estimate / placement.size / 1e9:.2f} GB.",
        flush=True,
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    ids = tuple(device.id for device in jax.devices())
    analyse(Config(), Placement(ids[:1]))
    analyse(Config(width=2560, depth=36, heads=32, mlp_width=10240), Placement(ids, sharded=True))
