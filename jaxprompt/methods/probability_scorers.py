"""Scorers with no weights: a model behind an API, and a file of what one once said."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprompt import functional as F
from jaxprompt.data import Dataset, read
from jaxprompt.data.labels import Label, label_key
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.calibrate import CORRECTION_SLOT, content_free_rows
from jaxprompt.methods.endpoint import Endpoint, Reply
from jaxprompt.methods.scorer import Chosen, Progress, Scorer, Task, no_progress
from jaxprompt.prompts.encoding import Answered, Row, fit_whole
from jaxprompt.prompts.generative import require_answer_last

_CHARACTERS_PER_TOKEN = 4
_FLOOR = 1e-12
_ROWS_TO_JUDGE_WORDS = 8
Paths = Sequence[str | os.PathLike[str]]


class ProbabilityScorer(Scorer):
    """For a label model, it also gives several prompts' probabilities: of the label words, then of other tokens."""

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        """`[N, K, V]`. The first call fixes the set of tokens."""
        raise NotImplementedError

    def priors(self) -> np.ndarray:
        """`[K, C]` each prompt's content-free probabilities."""
        raise NotImplementedError


class ApiScorer(ProbabilityScorer):
    def __init__(self, task: Task, endpoint: Endpoint) -> None:
        require_answer_last(task.template)
        super().__init__(task)
        assert task.words is not None
        self.endpoint = endpoint
        self.answers = [[f" {words[0].strip()}"] for words in task.words]
        self.one_shot: list[Answered] = []
        """With these, a label model sees one prompt for each, and not the scorer's own."""
        self._words = [list(dict.fromkeys(f" {word.strip()}" for word in words)) for words in task.words]
        self._other_tokens: list[str] | None = None
        if shared := [
            word for word, count in Counter(word for own in self._words for word in own).items() if count > 1
        ]:
            raise JaxpromptError(f"Two classes have the label word {shared[0].strip()!r}. Give one of them another.")

    def score(
        self, rows: Sequence[Row], chosen: Chosen, progress: Progress, whole_vocabulary: bool = False
    ) -> np.ndarray:
        replies = self._replies(rows, self.present(chosen), progress)
        if not whole_vocabulary:
            self._require_spellable(replies)
        return np.array([self._class_scores(reply) for reply in replies])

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
        by_prompt = [self._replies(rows, shown, progress) for shown in self._contexts(rows)]
        if self._other_tokens is None:
            self._require_spellable(by_prompt[0])
            totals: Counter[str] = Counter()
            for reply in (reply for replies in by_prompt for reply in replies):
                totals.update(reply)
            words = {word for own in self._words for word in own}
            self._other_tokens = [token for token, _ in totals.most_common(len(totals) // 4) if token not in words]
        tokens = [*self._words, *([token] for token in self._other_tokens)]
        found = np.array(
            [
                [[sum(reply.get(token, 0.0) for token in own) for own in tokens] for reply in replies]
                for replies in by_prompt
            ]
        ).swapaxes(0, 1)
        return found / np.maximum(found.sum(axis=2, keepdims=True), _FLOOR)

    def priors(self) -> np.ndarray:
        empty = content_free_rows(self)
        scores = [
            list(map(self._class_scores, self._replies(empty, shown, no_progress))) for shown in self._contexts(empty)
        ]
        return np.exp(F.content_free_prior(np.array(scores)))

    def _contexts(self, rows: Sequence[Row]) -> list[list[list[Answered]]]:
        return [[[item]] * len(rows) for item in self.one_shot] or [self.demonstrations(rows)]

    def _replies(self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]], progress: Progress) -> list[Reply]:
        prompts = [self._prompt(row, items) for row, items in zip(rows, shown or [[]] * len(rows), strict=True)]
        replies = self.endpoint.replies(prompts, progress)
        if not self.endpoint.chat:
            return replies
        # A chat reply opens a new message, so its first word may come with or without a space.
        merged: list[Counter[str]] = [Counter() for _ in replies]
        for own, reply in zip(merged, replies, strict=True):
            for token, share in reply.items():
                own.update({f" {token.strip()}": share})
        return list(map(dict, merged))

    def _prompt(self, row: Row, shown: Sequence[Answered]) -> str:
        """The server's tokenizer is not known, so lengths are estimated from characters."""
        template, budget = self.task.template, self.task.max_length * _CHARACTERS_PER_TOKEN
        instruction, separator = self.preamble or ("", "\n\n")
        opening = instruction and instruction + separator
        share = max(budget - len(opening) - len(template.as_text(dict.fromkeys(row, ""))), len(row)) // len(row)
        query = template.as_text(row)
        if len(opening + query) > budget:
            query = template.as_text({field: text[:share] for field, text in row.items()})
        texts = [item.heading + template.as_text(item.row, item.answers[0]) + separator for item in shown]
        return "".join([opening, *fit_whole(texts, shown, budget - len(opening + query)), query])

    def _class_scores(self, reply: Reply) -> list[float]:
        """A word that is not listed gets the last listed token's share or, if less, an even share of what is left."""
        absent = sum(word not in reply for own in self._words for word in own)
        bound = max(min(*reply.values(), (1 - sum(reply.values())) / max(absent, 1)), _FLOOR)
        return [float(np.mean([np.log(max(reply.get(word, bound), _FLOOR)) for word in own])) for own in self._words]

    def _require_spellable(self, replies: Sequence[Reply]) -> None:
        """A word of several tokens is never listed, and would silently lose every time."""
        seen = self.kept.setdefault("tokens", set())
        seen.update(token for reply in replies for token in reply)
        unseen = [word for own in self._words for word in own if word not in seen]
        if len(replies) < _ROWS_TO_JUDGE_WORDS:
            return
        for word in unseen:
            if starts := [token for token in seen if len(token) > 3 and word.startswith(token)]:
                raise JaxpromptError(
                    f"{self.endpoint.model!r} never offers the label word {word.strip()!r}, which may be several "
                    f"tokens to it. Use its start, {max(starts, key=len).strip()!r}, or another word."
                )
        if len(unseen) == sum(map(len, self._words)):
            likeliest = Counter(max(reply, key=reply.__getitem__) for reply in replies)
            raise JaxpromptError(
                f"{self.endpoint.model!r} offers none of the label words. "
                f"It answers {listing(dict(likeliest.most_common(5)))}. "
                "Name the words in the template, or choose others."
            )


class SavedHeader(NamedTuple):
    classes: list[Label]
    content_free: np.ndarray
    row_files: list[Path]


def read_header(paths: Paths) -> SavedHeader:
    """Of the files, the one that ends in .json says what the others' probabilities mean."""
    files = [Path(os.path.expanduser(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    headers = [path for path in files if path.suffix.lower() == ".json"]
    form = 'one .json file, with "classes" and "content_free", and files of rows with "probs"'
    if len(headers) != 1 or len(files) < 2:
        raise JaxpromptError(f"probabilities needs {form}.")
    try:
        header = json.loads(headers[0].read_bytes())
        classes, priors = list(header["classes"]), np.array(header["content_free"], float)
    except FileNotFoundError:
        raise JaxpromptError(f"There is no file {headers[0]}.") from None
    except (ValueError, KeyError, TypeError):
        raise JaxpromptError(f"{headers[0]} cannot be read: probabilities needs {form}.") from None
    if priors.ndim != 2 or priors.shape[1] != len(classes) or not (priors > 0).all():
        raise JaxpromptError(f"In {headers[0]}, content_free needs a positive number for each prompt and class.")
    return SavedHeader(classes, priors, [path for path in files if path not in headers])


class SavedScorer(ProbabilityScorer):
    """It knows only the rows in its files, which it finds by their text. A prediction is the mean of its prompts'."""

    def __init__(self, task: Task, paths: Paths) -> None:
        super().__init__(task)
        header, self._known = read_header(paths), {}
        keys = list(map(label_key, header.classes))
        if sorted(keys) != sorted(map(label_key, task.classes)):
            raise JaxpromptError(
                f"The saved probabilities are of {listing(header.classes)}, and not of {listing(task.classes)}."
            )
        order, shape = [keys.index(label_key(label)) for label in task.classes], None
        self._priors = header.content_free[:, order]
        for table in map(read, header.row_files):
            if "probs" not in table.columns:
                raise JaxpromptError(f"{table.name} has no column 'probs'.")
            for item in Dataset(table, task.template.fields):
                try:
                    probs = np.array(item.cells[table.columns.index("probs")], np.float32)
                except (ValueError, TypeError):
                    probs = np.zeros(0, np.float32)
                shape = shape or (len(self._priors), max(probs.shape[-1] if probs.ndim else 0, len(order)))
                if probs.shape != shape or not ((probs >= 0) & (probs <= 1)).all():
                    raise table.fault(item.number, f"probs must be {shape[0]} lists of {shape[1]} probabilities.")
                self._known[_key(item.fields)] = np.concatenate([probs[:, order], probs[:, len(order) :]], axis=1)

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        if unknown := [row for row in rows if _key(row) not in self._known]:
            raise JaxpromptError(
                f"No probabilities were saved for {listing(unknown[0].values())}. Add the file that has them."
            )
        progress(len(rows))
        return np.stack([self._known[_key(row)] for row in rows])

    def priors(self) -> np.ndarray:
        return self._priors

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        scores = np.log(np.maximum(self.views(rows, progress)[..., : len(self.task.classes)], _FLOOR))
        if self.task.method.filling(CORRECTION_SLOT):
            scores = np.asarray(F.calibrate(scores, np.log(self._priors)))
        return np.log(np.exp(scores).mean(axis=1))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        raise JaxpromptError("Saved probabilities have no prompt to inspect.")


def _key(row: Row) -> tuple[str, ...]:
    return tuple(text.strip() for text in row.values())
