"""A predictor for a model behind an OpenAI-compatible API."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, Self

import numpy as np

from jaxprompt import functional as F
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.prompt_bias import content_free_rows
from jaxprompt.methods.core.protocols import Chosen
from jaxprompt.options import Options
from jaxprompt.predictors.base import FLOOR, ProbabilityPredictor
from jaxprompt.predictors.endpoint import Endpoint, Reply
from jaxprompt.predictors.saved import BEHIND_AN_API, SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Answered, Row, fit_whole
from jaxprompt.prompts.generative import require_answer_last
from jaxprompt.prompts.template import CHARACTERS_PER_TOKEN

_MOST_TOKENS = 512
_PROBE_ROWS = 32
_LEAST_MASS = 1e-3
_ROWS_TO_JUDGE_WORDS = 8


class ApiPredictor(ProbabilityPredictor):
    """A predictor that sends prompts as text, and looks for the label words among the likeliest next tokens."""

    name = "api"

    def __init__(self, task: Task, endpoint: Endpoint) -> None:
        require_answer_last(task.template)
        if task.template.soft:
            raise JaxpromptError("A model behind an API cannot have {soft} in its template.")
        super().__init__(task)
        assert task.words is not None
        self.endpoint = endpoint
        self.answers = [[f" {words[0].strip()}"] for words in task.words]
        self.one_shot: list[Answered] = []
        """Demonstrations for a label model. If there are any, `views` uses a one-shot prompt for each of them."""
        self._words = [list(dict.fromkeys(f" {word.strip()}" for word in words)) for words in task.words]
        self._columns: dict[str, int] | None = None
        if shared := [
            word
            for word, count in Counter(word for class_words in self._words for word in class_words).items()
            if count > 1
        ]:
            raise JaxpromptError(f"Two classes have the label word {shared[0].strip()!r}. Give one of them another.")

    @property
    def model_name(self) -> str:
        return self.endpoint.model

    def describe(self) -> dict[str, Any]:
        return {"backbone": {"name": self.endpoint.model, "revision": None, "fingerprint": BEHIND_AN_API}}

    @classmethod
    def restore(cls, saved: SavedModel) -> Self:
        name = saved.manifest["backbone"]["name"]
        return cls(saved.task, Endpoint(str(saved.machine.endpoint), name, saved.machine.concurrency))

    def place(self, options: Options, layers: Layers = 0) -> None:
        self.endpoint = self.endpoint.at(str(options.endpoint), options.concurrency)

    def for_task(self, task: Task) -> Self:
        return type(self)(task, self.endpoint)

    def score(
        self, rows: Sequence[Row], chosen: Chosen, progress: Progress, whole_vocabulary: bool = False
    ) -> np.ndarray:
        replies = self._replies(rows, self.present(chosen), progress, judge_words=not whole_vocabulary)
        return np.array([self._class_scores(reply) for reply in replies])

    def fitting_ranks(self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]]) -> Iterable[Container[int]]:
        return (self._fit(row, items)[1] for row, items in zip(rows, shown, strict=True))

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        return [self._fit(row, [])[2] != self.task.template.as_text(row) for row in rows]

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        shown = self.demonstrations(rows) or [[]] * len(rows)
        return [
            {
                "prompt": self._prompt(row, items),
                "tokens": [],
                "truncated": {},
                "top_words": [[[token.strip(), share] for token, share in Counter(reply).most_common(top_words)]],
            }
            for row, items, reply in zip(rows, shown, self._replies(rows, shown, no_progress), strict=True)
        ]

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        by_prompt = [self._replies(rows, shown, progress, judge_words=True) for shown in self._contexts(rows)]
        if self._columns is None:
            totals: Counter[str] = Counter()
            for reply in (reply for replies in by_prompt for reply in replies):
                totals.update(reply)
            words = {word: label for label, class_words in enumerate(self._words) for word in class_words}
            others = [
                token for token, _ in totals.most_common(min(len(totals) // 4, _MOST_TOKENS)) if token not in words
            ]
            self._columns = words | {token: at for at, token in enumerate(others, len(self._words))}
        found = np.zeros((len(rows), len(by_prompt), max(self._columns.values()) + 1), np.float32)
        for prompt, replies in enumerate(by_prompt):
            for row, reply in enumerate(replies):
                for token in reply.keys() & self._columns.keys():
                    found[row, prompt, self._columns[token]] += reply[token]
        return found / np.maximum(found.sum(axis=2, keepdims=True), FLOOR)

    def priors(self) -> np.ndarray:
        empty = content_free_rows(self)
        scores = [
            list(map(self._class_scores, self._replies(empty, shown, no_progress))) for shown in self._contexts(empty)
        ]
        return np.exp(F.content_free_prior(np.array(scores)))

    def _contexts(self, rows: Sequence[Row]) -> list[list[list[Answered]]]:
        """Return the demonstrations of each row, for each of the prompts that a label model sees."""
        return [[[item]] * len(rows) for item in self.one_shot] or [self.demonstrations(rows)]

    def _replies(
        self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]], progress: Progress, judge_words: bool = False
    ) -> list[Reply]:
        prompts = [self._prompt(row, items) for row, items in zip(rows, shown or [[]] * len(rows), strict=True)]
        if judge_words and len(prompts) > _PROBE_ROWS:  # Check a sample first, so that a bad word costs little.
            self._judge_words(self._ask(prompts[:: len(prompts) // _PROBE_ROWS], no_progress))
        replies = self._ask(prompts, progress)
        if judge_words:
            self._judge_words(replies)
        return replies

    def _ask(self, prompts: Sequence[str], progress: Progress) -> list[Reply]:
        replies = self.endpoint.replies(prompts, progress)
        if not self.endpoint.chat:
            return replies
        # A chat reply opens a new message, so its first word may lack its space and have a capital.
        words = {word for class_words in self._words for word in class_words}
        by_case = {word.casefold(): word for word in words}
        merged: list[Counter[str]] = [Counter() for _ in replies]
        for totals, reply in zip(merged, replies, strict=True):
            for token, share in reply.items():
                spaced = f" {token.strip()}"
                totals.update({spaced if spaced in words else by_case.get(spaced.casefold(), spaced): share})
        return list(map(dict, merged))

    def _prompt(self, row: Row, shown: Sequence[Answered]) -> str:
        opening, kept, query = self._fit(row, shown)
        return "".join([opening, *kept.values(), query])

    def _fit(self, row: Row, shown: Sequence[Answered]) -> tuple[str, dict[int, str], str]:
        """Return the instruction, the demonstrations that fit (by rank) and the row's prompt, as texts.

        The server's tokenizer is not known, so lengths are estimated from characters.
        """
        template, budget = self.task.template, self.task.max_length * CHARACTERS_PER_TOKEN
        instruction, separator = self.preamble or ("", "\n\n")
        assert separator is not None, "a trained separator needs the model's weights"
        opening = instruction and instruction + separator
        share = max(budget - len(opening) - len(template.as_text(dict.fromkeys(row, ""))), len(row)) // len(row)
        query = template.as_text(row)
        if len(opening + query) > budget:
            query = template.as_text({field: text[:share] for field, text in row.items()})
        texts = [item.heading + template.as_text(item.row, item.answers[0]) + separator for item in shown]
        return opening, fit_whole(texts, shown, budget - len(opening + query)), query

    def _class_scores(self, reply: Reply) -> list[float]:
        """Return each class's mean log-probability over its label words.

        A word that the reply does not list gets the smallest listed probability or, if that is less, an equal share of
        the remaining probability.
        """
        if self._lacks_words(reply):
            return [float(np.log(_LEAST_MASS / len(self._words)))] * len(self._words)
        absent = sum(word not in reply for class_words in self._words for word in class_words)
        bound = max(min([*reply.values(), (1 - sum(reply.values())) / max(absent, 1)]), FLOOR)
        return [
            float(np.mean([np.log(max(reply.get(word, bound), FLOOR)) for word in class_words]))
            for class_words in self._words
        ]

    def _lacks_words(self, reply: Reply) -> bool:
        """Return whether the label words are so unlikely that their order says nothing about the row."""
        return sum(reply.get(word, 0.0) for class_words in self._words for word in class_words) < _LEAST_MASS

    def _judge_words(self, replies: Sequence[Reply]) -> None:
        """Raise an error or warn if label words are missing from the replies.

        A word of several tokens is never listed, so without this check its class would silently lose every time.
        """
        name, words = repr(self.endpoint.model), [word for class_words in self._words for word in class_words]
        seen = self.cache.setdefault("listed words", set())
        seen.update(word for word in words if any(word in reply for reply in replies))
        blank = sum(map(self._lacks_words, replies))
        likeliest = Counter(max(reply, key=reply.__getitem__) for reply in replies if reply)
        if len(replies) >= _ROWS_TO_JUDGE_WORDS:
            for word in (word for word in words if word not in seen):
                if starts := [token for token in likeliest if len(token.strip()) > 1 and word.startswith(token)]:
                    raise JaxpromptError(
                        f"{name} never offers the label word {word.strip()!r}, which its tokenizer may split. "
                        f"Use its start, {max(starts, key=len).strip()!r}, or another word."
                    )
        if 2 * blank > len(replies):
            raise JaxpromptError(
                f"For most rows {name} gives almost no probability to any of the label words. Name them in the "
                f"template, or choose others. It answers: {listing(dict(likeliest.most_common(5))) or 'nothing'}."
            )
        if len(replies) >= _ROWS_TO_JUDGE_WORDS and (unseen := [word.strip() for word in words if word not in seen]):
            warnings.warn(
                f"{name} has not offered {listing(unseen)}. Each label word must be a single token for this model.",
                stacklevel=2,
            )
        if blank:
            warnings.warn(
                f"For some rows {name} offers no label word, so their classes are equally likely.", stacklevel=2
            )
