"""A strategy of your own: plain self-training. Use it with `--import examples/self_training.py`."""

from dataclasses import dataclass

import numpy as np

from jaxprompt.methods import register
from jaxprompt.strategies import LabelledRows, Strategy, Tuning


@register
@dataclass(frozen=True)
class SelfTraining(Strategy):
    """Tune a model, let it label the texts that it is surest of, and tune again on both kinds of row."""

    name = "self-training"
    needs_unlabelled = True

    rounds: int = 2
    share: float = 0.5
    """The share of each predicted class that is added to the training rows."""

    def fit(self, data, runtime):
        texts, model = data.unlabelled, Tuning().fit(data, runtime)
        for _ in range(self.rounds):
            probabilities = model.probabilities(model.logits(texts))
            guesses, surest_first = probabilities.argmax(axis=1), np.argsort(-probabilities.max(axis=1))
            by_class = [surest_first[guesses[surest_first] == label] for label in range(len(data.classes))]
            chosen = np.concatenate([places[: round(self.share * len(places))] for places in by_class])
            rows = [*data.train.rows, *(texts[at] for at in chosen)]
            train = LabelledRows(rows, np.concatenate([data.train.labels, guesses[chosen]]))
            model = Tuning().fit(data._replace(train=train), runtime)
        return model
