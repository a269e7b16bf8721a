"""KPT (Hu et al. 2022): many label words for each class, filtered and calibrated on some unlabelled texts."""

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
_MOST_WORDS = 1000  # for each class


@dataclass(frozen=True)
class _KnowledgeHead(WordHead):
    """A head that scores each class by a weighted mean over the calibrated label words that were kept."""

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        logits = transformer.word_logits(hidden, params[WORD_IDS], precision)[:, 0]
        members = (params[WORD_WEIGHTS][0] > 0) & (params[KEPT] > 0)[:, None]
        return F.kpt_logits(logits, params[PRIOR], members, params.get(WEIGHTS))


@dataclass(frozen=True)
class Kpt(Component):
    """Knowledgeable prompt tuning. The first label word of each class is treated as the class's name."""

    name = "kpt"
    needs_mask = needs_masked_model = supplies_words = first_tokens = learns_unlabelled = takes_support = True

    file: str = ""
    """The path of a file of more label words.

    Each line has a class's name and then its words, separated by commas. The file can also be a JSON object from names
    to lists of words.
    """
    wordnet: bool = False
    """Whether to add the words that WordNet relates to each class's name."""
    support: int = 200
    """The maximum number of texts on which the words are filtered and calibrated."""
    rare: float = 0.5
    """A word is dropped if its mean logit is in this lowest fraction of the vocabulary."""
    relevance: float = 1.0
    """A word is dropped if its relevance to its class is below this value. With 0, relevance is not checked."""
    learning_rate: float = 0.06
    """The learning rate of the words' weights."""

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
        """Return each class's name, followed by its other words from the user, the file and WordNet.

        Words are compared by their first token. A word that several classes share is kept only where it is the name.
        """
        listed = given or _named_apart(classes, tokenizer)
        self.require(
            bool(listed),
            "the class names cannot serve as label words, so each needs a word. Give words with the `words` option",
        )
        filed = self._filed_words([(label, class_words[0]) for label, class_words in zip(classes, listed, strict=True)])
        by_token: list[dict[int, str]] = [{} for _ in classes]
        for known, class_words, more in zip(by_token, listed, filed, strict=True):
            words = [*class_words, *more, *(wordnet_relatives(class_words[0]) if self.wordnet else ())][:_MOST_WORDS]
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
        """Return each label word's mean logit on a sample of `rows`, and a mask of the words that pass the filters."""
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
        """Filter and calibrate the words on `rows`.

        Calibration makes every class equally common, so for imbalanced texts the class proportions that the plain
        prompt predicts are restored.
        """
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
        """Return the words that `file` lists for each class, which is looked up by its label and then by its name."""
        if not self.file:
            return [[] for _ in classes]
        self.require((path := Path(os.path.expanduser(self.file))).is_file(), f"there is no file {self.file}")
        text = "".join(TextFile(path, self.file).lines())
        try:
            lists = [[key, *words] for key, words in json.loads(text).items() if isinstance(words, list)]
        except (ValueError, AttributeError):
            lists = [re.split(r"[,;\t]", line) for line in text.splitlines() if line.strip()]
        by_name = {
            label_key(entry[0]): [word for word in map(str.strip, map(str, entry[1:])) if word] for entry in lists
        }
        found = [by_name.get(label_key(label), by_name.get(label_key(name))) for label, name in classes]
        missing = [name for (_, name), file_words in zip(classes, found, strict=True) if file_words is None]
        self.require(not missing, f"{self.file} has no list that starts with {listing(missing)}")
        return [file_words or [] for file_words in found]


def _named_apart(classes: Sequence[Label], tokenizer: Tokenizer) -> list[tuple[str, ...]]:
    """Return label words from the class names, trying to start each class with a different token.

    If some names start with the same token, each class leads with the rarest word of its name that is not yet taken.
    """

    def first_token(word: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode([f" {word}"])[0][:1])

    names = words_from_names(classes) or []
    if len(set(map(first_token, names))) == len(names):
        return [(name,) for name in names]
    parts, taken, listed = list(map(type_words, classes)), set(), []
    uses = Counter(word for name_words in parts for word in set(name_words))
    for name_words in parts:
        choices = sorted([*name_words, *map(str.title, name_words)], key=lambda word: uses[word.lower()])
        name = next((word for word in choices if first_token(word) not in taken), name_words[0])
        taken.add(first_token(name))
        listed.append((name, *name_words))
    return listed
