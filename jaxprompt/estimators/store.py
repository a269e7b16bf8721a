"""Looking at and editing the examples that a fitted classifier predicts with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.data import Dataset
from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.schema.columns import Columns
from jaxprompt.engine.network import Network
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.retrieval import Retrieval
from jaxprompt.models import Params
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import local_models
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.strategies.training_data import labelled_rows


class Store:
    """Each example has an id, which at first is its place among the training rows, from 1."""

    def __init__(self, model: Predictor, open_data: Callable[..., Dataset]) -> None:
        self._predictor, self._open = model, open_data

    def __len__(self) -> int:
        return len(self._predictor.remembered().rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (_entry(self._predictor, at) for at in range(len(self)))

    def add(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> list[int]:
        """Store more labelled rows, of the classes that the model has. Returns their ids."""
        model = self._predictor
        data = labelled_rows(self._open(X, columns, y, labelled=True), model.task.classes)
        model.set_state(model.trained_params, model.remembered().plus(data, model.arrays_for(data.rows)))
        return model.remembered().ids[-len(data.rows) :].tolist()

    def relabel(self, labels: Mapping[int, Label]) -> None:
        """Give each of these ids another label."""
        model, memory = self._predictor, self._predictor.remembered()
        index = {label_key(label): at for at, label in enumerate(model.task.classes)}
        for label in labels.values():
            if label_key(label) not in index:
                raise JaxpromptError(f"The model has no class {label!r}. {suggest(label, model.task.classes)}")
        changed = memory.labels.copy()
        changed[self._places(labels)] = [index[label_key(label)] for label in labels.values()]
        model.set_state(model.trained_params, replace(memory, labels=changed))

    def remove(self, ids: int | Iterable[int]) -> None:
        """Forget these examples. The weights keep whatever they learned from them."""
        kept = np.delete(np.arange(len(self)), self._places(ids if isinstance(ids, Iterable) else [ids]))
        if not len(kept):
            raise JaxpromptError("That would empty the store. Add the new examples first.")
        self._predictor.set_state(self._predictor.trained_params, self._predictor.remembered().only(kept))

    def neighbours(self, X: Any, *, columns: Columns | None = None) -> list[list[dict[str, Any]]]:
        """For each row, the stored examples that vote on it, nearest first, each with its `share` of the vote."""
        if not self._predictor.task.method.filling("store"):
            raise JaxpromptError("Only the method 'retrieval' has neighbours.")
        chunks = self._open(X, columns).chunks()
        return [found for items in chunks for found in neighbours(self._predictor, [item.fields for item in items])]

    def _places(self, ids: Iterable[int]) -> list[int]:
        places, wanted = {own: at for at, own in enumerate(self._predictor.remembered().ids.tolist())}, list(ids)
        if unknown := [own for own in wanted if own not in places]:
            raise JaxpromptError(f"The store has no example with the id {listing(unknown)}.")
        return [places[own] for own in wanted]


def neighbours(model: Predictor, rows: Sequence[Row]) -> list[list[dict[str, Any]]]:
    """In an ensemble, the first member's."""
    model = local_models(model)[0]
    return [
        [_entry(model, int(at)) | {"share": share} for at, share in found.tolist()]
        for found in model.run(model.examples(rows), _places_and_shares)
    ]


def _places_and_shares(network: Network, params: Params, batch: Batch) -> Array:
    """`[B, k, 2]`. Float32 holds every place exactly, up to 16 million."""
    retrieval = next(plugin for plugin in network.plugins if isinstance(plugin, Retrieval))
    scores, places = retrieval.search(network, params, network.hidden(params, batch))
    return jnp.stack([places.astype(jnp.float32), jax.nn.softmax(scores)], axis=-1)


def _entry(model: Predictor, at: int) -> dict[str, Any]:
    memory = model.remembered()
    return {"id": int(memory.ids[at]), "input": dict(memory.rows[at]), "label": model.task.classes[memory.labels[at]]}
