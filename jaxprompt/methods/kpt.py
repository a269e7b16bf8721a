"""KPT (Hu et al. 2022): many words for each class, thinned and calibrated on some unlabelled texts."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt import functional as F
from jaxprompt.data.io.text import TextFile
from jaxprompt.data.labels import Label, label_key
from jaxprompt.engine.network import WORD_IDS
from jaxprompt.engine.prediction import Progress
from jaxprompt.errors import listing
from jaxprompt.methods.core.component import CORRECTION_SLOT, WORDS_SLOT, Component
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead, vocabulary_logits
from jaxprompt.methods.core.prompt_bias import is_imbalanced, offsets_for_shares, predicted_shares, sample_of
from jaxprompt.methods.core.protocols import ClassWords, ModelLike
from jaxprompt.models import Params, Precision
from jaxprompt.models.transformer import Transformer
from jaxprompt.prompts.augmentation import wordnet_relatives
from jaxprompt.prompts.class_names import type_words, words_from_names
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer

PRIOR, KEPT, WEIGHTS = "kpt.prior", "kpt.kept", "kpt.weights"
_MOST_WORDS = 1000  # of a class


@dataclass(frozen=True)
class _KnowledgeHead(WordHead):
    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        logits = transformer.word_logits(hidden, params[WORD_IDS], precision)[:, 0]
        members = (params[WORD_WEIGHTS][0] > 0) & (params[KEPT] > 0)[:, None]
        return F.kpt_logits(logits, params[PRIOR], members, params.get(WEIGHTS))


@dataclass(frozen=True)
class Kpt(Component):
    """A class's first word is its name."""

    name = "kpt"
    needs_mask = needs_masked_model = supplies_words = first_tokens = learns_unlabelled = takes_support = True

    file: str = ""
    """More words: a line for each class, of its name and then its words with commas between; or a JSON object."""
    wordnet: bool = False
    """Add the words that WordNet relates to each name."""
    support: int = 200
    """The most texts to refine and calibrate on."""
    rare: float = 0.5
    """A word is dropped if it is in this least likely share of the vocabulary."""
    relevance: float = 1.0
    """A word is dropped if its relevance is under this; 0 keeps them all."""
    learning_rate: float = 0.06
    """Of the words' weights."""

    @property
    def slots(self) -> set[str]:
        return {WORDS_SLOT, CORRECTION_SLOT}

    @property
    def head(self) -> WordHead:
        return _KnowledgeHead()

    @property
    def prompt_rate(self) -> float:
        return self.learning_rate

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        self.require(template.masks == 1, "the template needs one {mask}")
        self.require(self.rare < 1, "rare must be under 1")
        return template

    def label_words(self, classes: Sequence[Label], given: ClassWords | None, tokenizer: Tokenizer) -> ClassWords:
        """A word stands for its first token. One that several classes have is kept only where it is the name."""
        listed = given or _named_apart(classes, tokenizer)
        self.require(bool(listed), "the classes' names say nothing, so each needs a word. Give words")
        filed = self._filed_words([(label, own[0]) for label, own in zip(classes, listed, strict=True)])
        by_token: list[dict[int, str]] = [{} for _ in classes]
        for known, own, more in zip(by_token, listed, filed, strict=True):
            words = [*own, *more, *(wordnet_relatives(own[0]) if self.wordnet else ())][:_MOST_WORDS]
            for word, ids in zip(words, tokenizer.encode([f" {word}" for word in words]), strict=True):
                if not known or (ids and tokenizer.unknown not in ids):
                    known.setdefault(ids[0] if ids else -1, word)
        owners = Counter(token for known in by_token for token in known)
        return tuple(
            tuple(word for at, (token, word) in enumerate(known.items()) if not at or owners[token] == 1)
            for known in by_token
        )

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        return {WEIGHTS: np.zeros(model.label_tokens)}

    def prepare(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> Params:
        assert model.verbalizer is not None
        drawn = np.random.default_rng([model.task.seed, 13]).permutation(len(rows))[: self.support].tolist()
        logits = model.run(model.examples([rows[at] for at in drawn]), vocabulary_logits, progress)
        ids, owners, prior = model.verbalizer.word_ids, model.verbalizer.weights[0].argmax(axis=1), logits.mean(0)
        names = np.unique(owners, return_index=True)[1]
        kept = prior[ids] >= np.quantile(prior, self.rare)
        if self.relevance:
            kept &= np.asarray(F.word_relevance(logits[:, ids], owners, names)) >= self.relevance
        kept[names] = True
        return {PRIOR: prior[ids], KEPT: kept.astype(np.float32)}

    def learn_unlabelled(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> None:
        """Calibration makes every class equally common. For imbalanced texts, the prompt's own shares are put back."""
        assert model.verbalizer is not None and model.task.words is not None
        model.set_state(arrays := self.prepare(model, rows, progress), None)
        plain, sample = (
            model.plain(tuple(words[:1] for words in model.task.words)),
            sample_of(rows, model.task.seed),
        )
        if is_imbalanced(plain, sample, zero_shot := plain.logits(sample)):
            offsets = offsets_for_shares(model.logits(sample), predicted_shares(zero_shot))
            model.set_state(arrays | {PRIOR: arrays[PRIOR] - offsets[model.verbalizer.weights[0].argmax(axis=1)]}, None)

    def _filed_words(self, classes: Sequence[tuple[Label, str]]) -> list[list[str]]:
        if not self.file:
            return [[] for _ in classes]
        self.require((path := Path(os.path.expanduser(self.file))).is_file(), f"there is no file {self.file}")
        text = "".join(TextFile(path, self.file).lines())
        try:
            lists = [[key, *words] for key, words in json.loads(text).items() if isinstance(words, list)]
        except (ValueError, AttributeError):
            lists = [re.split(r"[,;\t]", line) for line in text.splitlines() if line.strip()]
        by_name = {label_key(own[0]): [word for word in map(str.strip, map(str, own[1:])) if word] for own in lists}
        found = [by_name.get(label_key(label), by_name.get(label_key(name))) for label, name in classes]
        missing = [name for (_, name), own in zip(classes, found, strict=True) if own is None]
        self.require(not missing, f"{self.file} has no list that starts with {listing(missing)}")
        return [own or [] for own in found]


def _named_apart(classes: Sequence[Label], tokenizer: Tokenizer) -> list[tuple[str, ...]]:
    """Each class's name. If some start alike, each leads with the rarest of its words that is still free."""

    def first_token(word: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode([f" {word}"])[0][:1])

    names = words_from_names(classes) or []
    if len(set(map(first_token, names))) == len(names):
        return [(name,) for name in names]
    parts, taken, listed = list(map(type_words, classes)), set(), []
    uses = Counter(word for own in parts for word in set(own))
    for own in parts:
        choices = sorted([*own, *map(str.title, own)], key=lambda word: uses[word.lower()])
        name = next((word for word in choices if first_token(word) not in taken), own[0])
        taken.add(first_token(name))
        listed.append((name, *own))
    return listed
