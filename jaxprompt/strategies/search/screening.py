"""Scoring many candidate prompts without tuning, from one forward pass over the rows for each template."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import Array

from jaxprompt import functional as F
from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.protocols import ClassWords
from jaxprompt.metrics.scores import accuracy_and_loss
from jaxprompt.models import Params
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import fill_soft, parse_template
from jaxprompt.strategies.search.words import SHORTLIST, best_assignments, near_shortlists, shortlists


class PromptScreener:
    """Scores prompts from the untuned model's features at the mask, which it caches for each template."""

    def __init__(self, model: PromptModel, train: LabelledRows, dev: LabelledRows) -> None:
        self.model, self.train, self.dev = model, train, dev
        self._table, self._biases = map(to_host, model.network.transformer(model.params()).decoder())
        self._features: dict[str, list[np.ndarray]] = {}

    def model_for(self, template: str) -> PromptModel:
        """Return the model with this template. Soft tokens are left out, because they have not been trained."""
        return self.model.for_task(replace(self.model.task, template=parse_template(fill_soft(template))))

    def read(self, templates: Sequence[str], progress: Progress) -> None:
        """Compute and cache the features of any new templates, all together so that they share batches."""
        rows, model = [*self.train.rows, *self.dev.rows], self.model
        if new := [text for text in dict.fromkeys(templates) if text not in self._features]:
            others = map(self.model_for, new)
            examples = [example for other in others for example in other.template_encoder.examples(rows, [[1]])]
            for text, features in zip(new, np.split(model.run(examples, _features, progress), len(new)), strict=True):
                self._features[text] = np.split(features, [len(self.train.rows)])

    def find_words(self, template: str, keep: int, near: ClassWords | None) -> list[ClassWords]:
        """Return the best `keep` sets of label words for the template, judged on the training rows only.

        If `near` is given, the search is limited to words whose embeddings are close to those words.
        """
        words, labels = self.model.tokenizer.whole_words, self.train.labels
        tokens = np.array(list(words))
        vectors = self._table[tokens]
        logits = self._features[template][0] @ vectors.T + self._biases[tokens]
        if near:
            lists = near_shortlists(logits, labels, vectors, self._class_vectors(near))
        else:
            lists = shortlists(logits, labels, max(SHORTLIST, int(labels.max()) + 1))
        found = best_assignments(logits, labels, lists, keep)
        return [tuple((words[token],) for token in tokens[list(assignment)].tolist()) for assignment in found]

    def promise(self, template: str, words: ClassWords) -> tuple[float, float]:
        """Return a sort key, higher for a better prompt: the sum of two dev accuracies, and then the negative loss.

        The first accuracy is that of the label words, after subtracting their mean logits on the training rows. The
        second is that of a nearest-mean classifier, which estimates how well the template would do after tuning.
        """
        (train, dev), labels = self._features[template], self.dev.labels
        logits = (dev - train.mean(axis=0)) @ self._class_vectors(words).T
        weights, biases = map(np.asarray, F.class_mean_weights(train, self.train.labels, len(words)))
        accuracy, loss = accuracy_and_loss(logits, labels)
        return accuracy + accuracy_and_loss(dev @ weights.T + biases, labels)[0], -loss

    def _class_vectors(self, words: ClassWords) -> np.ndarray:
        """Return the mean output embedding of the tokens of each class's label words."""
        encode = self.model.tokenizer.encode
        return np.stack(
            [
                self._table[np.concatenate(encode([f" {word}" for word in class_words]))].mean(axis=0)
                for class_words in words
            ]
        )


def _features(network: Network, params: Params, batch: Batch) -> Array:
    return network.transformer(params).word_features(network.read(params, batch)[:, :1], network.precision)[:, 0]
