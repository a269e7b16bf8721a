"""Scoring many candidate answers to one prompt.

The prompt is run once. The answers are arranged in a prefix tree, so the tokens that they share also run once.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine import hardware
from jaxprompt.engine.compilation import engine_settings, releasable
from jaxprompt.engine.network import Network, PrefillState
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.models import AnyArray, Params, Tokens
from jaxprompt.models.config import TRUNK
from jaxprompt.prompts.encoding import Prompt
from jaxprompt.prompts.packing import Shape, bucket, pack

_NODES = 128
_EDGES_PER_NODE = 16
_PROMPTS_ON_A_CHIP = 32
Answer = tuple[int, ...]


class _Tree(NamedTuple):
    """A prefix tree of W nodes that holds some of one prompt's answers. Node 0 is the prompt's last token."""

    ids: AnyArray
    depths: AnyArray
    ancestors: AnyArray
    """A `[W, W]` mask of each node's ancestors, including the node itself."""
    parents: AnyArray
    """The `[E]` indices of the nodes that predict the tokens in `targets`, with one entry for each edge."""
    targets: AnyArray


@engine_settings()
def answer_log_probs(
    network: Network,
    params: Params,
    prompts: Sequence[Prompt],
    answers: Sequence[Sequence[Answer]],
    progress: Progress = no_progress,
) -> list[np.ndarray]:
    """Return, for each prompt, the total log-probability of each of its answers. No answer may be empty."""
    found = [np.zeros(len(candidates)) for candidates in answers]
    longest = max((len(answer) for candidates in answers for answer in candidates), default=1)
    nodes = max(bucket(longest, 1), min(_NODES, bucket(max(1 + sum(map(len, group)) for group in answers), 1)))
    size = network.placement.whole_rows(1 if hardware.on_cpu() else _PROMPTS_ON_A_CHIP)
    order = sorted(range(len(prompts)), key=lambda at: len(prompts[at].ids))
    output_positions = bucket(max(len(prompt.computed) for prompt in prompts), 1)
    for chosen in (order[start : start + size] for start in range(0, len(order), size)):
        padded = [*chosen, *chosen[:1] * (size - len(chosen))]
        shape = Shape(size, max(32, bucket(len(prompts[chosen[-1]].ids), 1)), output_positions, size)
        batch = pack([(prompts[at],) for at in padded], padded, range(size), shape)
        opening = _begin(network, params, batch, nodes - 1)
        empty: tuple[_Tree, dict[int, list[int]]] = _tree({(): 0}, {}, nodes), {}
        for step in zip_longest(*(_trees(answers[at], nodes) for at in chosen), fillvalue=empty):
            trees = [tree for tree, _ in (*step, *[empty] * (size - len(step)))]
            edges = np.asarray(_edges(network, params, opening, _Tree(*map(np.stack, zip(*trees, strict=True)))))
            for at, edge_log_probs, (_, paths) in zip(chosen, edges.tolist(), step, strict=False):
                found[at][list(paths)] = [sum(map(edge_log_probs.__getitem__, path)) for path in paths.values()]
        progress(len(chosen))
    return found


def _trees(answers: Sequence[Answer], most: int) -> Iterator[tuple[_Tree, dict[int, list[int]]]]:
    """Split the answers into trees of at most `most` nodes.

    Yield each tree with a map from an answer's index in `answers` to the edges along its path.
    """
    nodes, edges, paths = {Answer(): 0}, dict[Answer, int](), dict[int, list[int]]()
    for at in sorted(range(len(answers)), key=answers.__getitem__):
        starts = [answers[at][:length] for length in range(1, len(answers[at]) + 1)]
        new_nodes = sum(start not in nodes for start in starts[:-1])
        if len(nodes) + new_nodes > most or len(edges) + len(starts) > _EDGES_PER_NODE * most:
            yield _tree(nodes, edges, most), paths
            nodes, edges, paths = {(): 0}, {}, {}
        for start in starts[:-1]:
            nodes.setdefault(start, len(nodes))
        paths[at] = [edges.setdefault(start, len(edges)) for start in starts]
    if paths:
        yield _tree(nodes, edges, most), paths


def _tree(nodes: dict[Answer, int], edges: dict[Answer, int], size: int) -> _Tree:
    (ids, depths), ancestors = np.zeros((2, size), np.int32), np.eye(size, dtype=bool)
    for start, at in nodes.items():
        if start:
            ids[at], depths[at] = start[-1], len(start)
            ancestors[at] |= ancestors[nodes[start[:-1]]]
    parents, targets = np.zeros((2, _EDGES_PER_NODE * size), np.int32)
    parents[: len(edges)], targets[: len(edges)] = [nodes[edge[:-1]] for edge in edges], [edge[-1] for edge in edges]
    return _Tree(ids, depths, ancestors, parents, targets)


_begin = releasable(jax.jit(Network.begin, static_argnums=(0, 3)))


@releasable
@partial(jax.jit, static_argnames="network")
def _edges(network: Network, params: Params, opening: PrefillState, tree: _Tree) -> Array:
    """Return the `[R, E]` log-probabilities of the edges in each row's tree."""
    transformer, ids, (last, caches, before, encoded, position) = (
        network.transformer(network.derived(params)),
        tree.ids[:, 1:],
        opening,
    )
    visible = jnp.concatenate([jnp.repeat(before[:, None], ids.shape[1], axis=1), tree.ancestors[:, 1:, 1:]], axis=2)
    new = Tokens(ids, jnp.full_like(ids, TRUNK), position + tree.depths[:, 1:] - 1, ids, ids)
    hidden, _ = transformer.step(new, caches, jnp.int32(before.shape[1]), visible, encoded, network.precision)
    logits = transformer.word_logits(jnp.concatenate([last, hidden], axis=1), None, network.precision)
    totals, rows = jax.nn.logsumexp(logits, axis=2), jnp.arange(len(ids))[:, None]
    return network.placement.everywhere(logits[rows, tree.parents, tree.targets] - totals[rows, tree.parents])
