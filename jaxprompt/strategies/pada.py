"""PADA (Ben-David, Oved and Reichart 2022): the model writes a prompt for each text, and then classifies with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from jaxprompt.engine.decoding import Decoding
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.memory import LabelledRows, row_text
from jaxprompt.options import Options
from jaxprompt.predictors.answer_scorer import AnswerScorer
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.inspection import inspect_rows
from jaxprompt.predictors.text_generator import Pairs
from jaxprompt.prompts.class_names import plain_words
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import generation
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData

DOMAIN = "domain"
DOMAIN_PROMPTER = "google-t5/t5-base"
_MOST_FEATURES = 1000
_MOST_ELSEWHERE = 1.5  # a feature's count in other domains, as a multiple of that in its own
_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Pada(Strategy):
    """Train one T5 model to write a prompt about each text's domain, and then to classify the text."""

    name = "pada"
    stands_alone = writes_prompts = True
    training_fields = (DOMAIN,)

    features: int = 5
    """The number of domain-related features (words) in each prompt."""
    writing: float = 0.2
    """The fraction of the training examples that teach the model to write the prompt, instead of to classify."""
    beams: int = 1
    """The number of beams with which the prompt is generated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.writing <= 0.9, "writing must be at most 0.9")

    def takes_unlabelled(self, options: Options, labelled: bool) -> bool:
        return False

    def backbones(self, options: Options) -> list[str]:
        return [str(options.model or DOMAIN_PROMPTER)]

    def fit(self, data: TrainingData, runtime: Runtime) -> "DomainPrompter":
        self.require(runtime.options.template is None, "the model writes its own prompts. Leave out the template")
        assert data.train is not None
        options, fields = replace(runtime.options, model=self.backbones(runtime.options)[0]), [*data.fields[:-1]]
        prompter = generation.new_answer_scorer(
            DomainPrompter, Pada, options, fields, data.classes, map(plain_words, data.classes)
        )

        def apart(part: LabelledRows) -> tuple[LabelledRows, list[str]]:
            if not all(row[DOMAIN].strip() for row in part.rows):
                raise JaxpromptError("The method 'pada' needs every labelled row's domain, and some are blank.")
            texts = [{field: row[field] for field in fields} for row in part.rows]
            return LabelledRows(texts, part.labels), [plain_words(row[DOMAIN]) for row in part.rows]

        rows, domains = apart(data.train)
        check_training_rows(options.verbose, prompter, rows.rows)
        features = domain_features(list(map(row_text, rows.rows)), domains)
        if len(features) < 2:
            raise JaxpromptError(f"The method 'pada' needs rows of two domains or more, and all are {domains[0]!r}.")
        checking: Pairs | None = None
        if data.dev:
            dev, dev_domains = apart(data.dev)
            if unknown := set(dev_domains) - features.keys():
                raise JaxpromptError(f"The dev rows must be of the training rows' domains, and not {listing(unknown)}.")
            checking = prompter.pairs(dev, dev_domains, features, writing=False)
        generation.tune(
            prompter, runtime.using(options), prompter.pairs(rows, domains, features, writing=True), checking
        )
        return prompter


def domain_features(texts: Sequence[str], domains: Sequence[str]) -> dict[str, list[str]]:
    """Return each domain's characteristic words, ranked by their mutual information with the domain.

    Words that mostly occur in other domains are left out.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(binary=True, token_pattern=r"\b[^\W\d]{2,}\b|$")  # never an empty vocabulary
    present, words = counter.fit_transform(texts), counter.get_feature_names_out()
    everywhere, features = np.ravel(present.sum(axis=0)), {}
    for domain in dict.fromkeys(domains):
        in_domain = np.array(domains) == domain
        inside = np.ravel(present[in_domain].sum(axis=0))
        elsewhere = everywhere - inside
        cells = inside, elsewhere, in_domain.sum() - inside, (~in_domain).sum() - elsewhere
        information = sum(xlogy(cell, cell) for cell in cells)
        information -= xlogy(everywhere, everywhere) + xlogy(len(texts) - everywhere, len(texts) - everywhere)
        ranked = np.argsort(-information, kind="stable")
        kept = (elsewhere <= _MOST_ELSEWHERE * inside) & (words != "")
        features[domain] = words[ranked[kept[ranked]][:_MOST_FEATURES]].tolist()
    return features


class DomainPrompter(AnswerScorer):
    """PADA's predictor, which generates a prompt for each text and then scores the class names given that prompt."""

    name = "domain-prompter"

    @property
    def settings(self) -> Pada:
        return self.task.method.get(Pada)

    def pairs(self, data: LabelledRows, domains: Sequence[str], features: dict[str, list[str]], writing: bool) -> Pairs:
        """Return input and target texts that teach the model to classify each row, given its reference prompt.

        If `writing` is true, add examples that teach the model to generate the prompt.
        """
        texts, share = list(map(_labelled_text, data.rows)), self.settings.writing
        prompts = self._true_prompts(texts, domains, features)
        count = round(writing * len(texts) * share / (1 - share))
        drawn = np.resize(np.random.default_rng([self.task.seed, 17]).permutation(len(texts)), count).tolist()
        inputs = [*map(_prompted, prompts, texts), *(_asking(texts[at]) for at in drawn)]
        targets = [*(self.names[label] for label in data.labels), *(prompts[at] for at in drawn)]
        return Pairs([{"text": text} for text in inputs], targets)

    def prompts_per_row(self) -> int:
        return 2

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        template_encoder = self.template_encoders[0]
        answers = [(*ids, template_encoder.ends[0]) for ids in template_encoder.encode_targets(self.names)]
        return np.stack(self.answer_scores(self._with_prompts(rows, progress), [answers] * len(rows), progress))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        return inspect_rows(self, [{"text": text} for text in self._with_prompts(rows, no_progress)], top_words)

    def _with_prompts(self, rows: Sequence[Row], progress: Progress) -> list[str]:
        texts, decoding = list(map(_labelled_text, rows)), Decoding(_PROMPT_TOKENS, self.settings.beams)
        written = self.write([{"text": _asking(text)} for text in texts], decoding, None, 0, progress=progress)
        return [_prompted(prompt.text, text) for prompt, text in zip(written, texts, strict=True)]

    def _true_prompts(self, texts: Sequence[str], domains: Sequence[str], features: dict[str, list[str]]) -> list[str]:
        """Return each text's reference prompt: the domain's name, and its features nearest to the text's tokens."""
        table, prompts = to_host(self.backbone.params["embeddings.words"]), []
        vectors = {
            domain: np.array([table[ids].mean(axis=0) for ids in self.tokenizer.encode(words)]).reshape(
                -1, table.shape[1]
            )
            for domain, words in features.items()
        }
        cut = [text[: 16 * self.task.max_length] for text in texts]
        for ids, domain in zip(self.tokenizer.encode(cut), domains, strict=True):
            distances = cdist(vectors[domain], table[sorted(set(ids)) or [0]]).min(axis=1)
            nearest = np.argsort(distances, kind="stable")[: self.settings.features].tolist()
            prompts.append(f"{domain} - {', '.join(features[domain][at] for at in nearest)}")
        return prompts


def _labelled_text(row: Row) -> str:
    """Return the row as one text.

    Several fields are prefixed with their names, since a field may not end in a full stop.
    """
    return " ".join(f"{field}: " * (len(row) > 1) + text.strip() for field, text in row.items())


def _asking(text: str) -> str:
    return f"domain: {text}"


def _prompted(prompt: str, text: str) -> str:
    return f"{prompt}: {text}"
