"""Viewing and editing the stored examples that a fitted classifier uses to predict."""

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
    """The stored examples of a fitted classifier, available as `classifier.store`.

    Iterating yields a dictionary of `id`, `input` and `label` for each example. The id of a training example is its
    position among the training rows, counted from 1.
    """

    def __init__(self, model: Predictor, open_data: Callable[..., Dataset]) -> None:
        self._predictor, self._open = model, open_data

    def __len__(self) -> int:
        return len(self._predictor.remembered().rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (_entry(self._predictor, at) for at in range(len(self)))

    def add(self, X: Any, y: Any = None, *, columns: Columns | None = None) -> list[int]:
        """Add labelled examples to the store, without retraining.

        Args:
            X: the new rows. Their labels must be among the classifier's classes.
            y: the label of each row. By default, the labels are read from a column of `X`.
            columns: the column that holds each field and the label, if that is not clear from the column names.

        Returns:
            The ids of the new examples.

        Example:
            `classifier.store.add(["A fine film."], ["positive"])`
        """
        model = self._predictor
        data = labelled_rows(self._open(X, columns, y, labelled=True), model.task.classes)
        model.set_state(model.trained_params, model.remembered().plus(data, model.arrays_for(data.rows)))
        return model.remembered().ids[-len(data.rows) :].tolist()

    def relabel(self, labels: Mapping[int, Label]) -> None:
        """Change the labels of stored examples.

        Args:
            labels: a mapping from an example's id to its new label.

        Returns:
            None.

        Example:
            `classifier.store.relabel({12: "positive"})`
        """
        model, memory = self._predictor, self._predictor.remembered()
        index = {label_key(label): at for at, label in enumerate(model.task.classes)}
        for label in labels.values():
            if label_key(label) not in index:
                raise JaxpromptError(f"The model has no class {label!r}. {suggest(label, model.task.classes)}")
        changed = memory.labels.copy()
        changed[self._places(labels)] = [index[label_key(label)] for label in labels.values()]
        model.set_state(model.trained_params, replace(memory, labels=changed))

    def remove(self, ids: int | Iterable[int]) -> None:
        """Remove examples from the store. The trained weights keep whatever they learned from those examples.

        Args:
            ids: one id or several. At least one example must remain.

        Returns:
            None.

        Example:
            `classifier.store.remove([3, 12])`
        """
        kept = np.delete(np.arange(len(self)), self._places(ids if isinstance(ids, Iterable) else [ids]))
        if not len(kept):
            raise JaxpromptError("That would empty the store. Add the new examples first.")
        self._predictor.set_state(self._predictor.trained_params, self._predictor.remembered().only(kept))

    def neighbours(self, X: Any, *, columns: Columns | None = None) -> list[list[dict[str, Any]]]:
        """Find the stored examples that vote on each row's label. This needs the method "retrieval".

        Args:
            X: the input rows, as texts, a table, a file name or any other source of data.
            columns: the column that holds each field, if that is not clear from the column names.

        Returns:
            For each row, a list of stored examples, nearest first. Each is a dictionary of its `id`, `input`, `label`
            and `share` of the vote.

        Example:
            `classifier.store.neighbours(["A fine film."])[0]`
        """
        if not self._predictor.task.method.filling("store"):
            raise JaxpromptError("Only the method 'retrieval' has neighbours.")
        chunks = self._open(X, columns).chunks()
        return [found for items in chunks for found in neighbours(self._predictor, [item.fields for item in items])]

    def _places(self, ids: Iterable[int]) -> list[int]:
        """Return the index in the store of each id."""
        places, wanted = (
            {example_id: at for at, example_id in enumerate(self._predictor.remembered().ids.tolist())},
            list(ids),
        )
        if unknown := [example_id for example_id in wanted if example_id not in places]:
            raise JaxpromptError(f"The store has no example with the id {listing(unknown)}.")
        return [places[example_id] for example_id in wanted]


def neighbours(model: Predictor, rows: Sequence[Row]) -> list[list[dict[str, Any]]]:
    """Return the nearest stored examples of each row. For an ensemble, the first member's store is searched."""
    model = local_models(model)[0]
    return [
        [_entry(model, int(at)) | {"share": share} for at, share in found.tolist()]
        for found in model.run(model.examples(rows), _places_and_shares)
    ]


def _places_and_shares(network: Network, params: Params, batch: Batch) -> Array:
    """Return the index and vote share of each of the k neighbours, with shape `[B, k, 2]`.

    The indices are stored as float32, which is exact up to 16 million.
    """
    retrieval = next(plugin for plugin in network.plugins if isinstance(plugin, Retrieval))
    scores, places = retrieval.search(network, params, network.hidden(params, batch))
    return jnp.stack([places.astype(jnp.float32), jax.nn.softmax(scores)], axis=-1)


def _entry(model: Predictor, at: int) -> dict[str, Any]:
    memory = model.remembered()
    return {"id": int(memory.ids[at]), "input": dict(memory.rows[at]), "label": model.task.classes[memory.labels[at]]}
