"""Telling the user how much of their text a model cannot read: rows that are too long, or in an unknown script."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.memory import row_text
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import local_models
from jaxprompt.progress import say
from jaxprompt.prompts.encoding import Row

_MOST_UNREADABLE = 0.2
_ROWS_JUDGED = 1000


@dataclass
class Coverage:
    """Running counts of the rows in one call that are truncated, or that the tokenizer cannot read."""

    predictor: Predictor
    rows: int = 0
    truncated: int = 0
    unreadable: int = 0

    def add(self, rows: Sequence[Row]) -> None:
        """Add `rows` to the counts."""
        self.rows += len(rows)
        self.truncated += sum(self.predictor.truncates(rows))
        self.unreadable += int(unreadable(self.predictor, rows).sum())

    def report(self, verbose: bool) -> None:
        """If `verbose` is true, print the counts that are above zero."""
        limit = self.predictor.most_tokens
        cut = f"{self.truncated:,} of {self.rows:,} rows were cut to fit the {limit:,} tokens that the model reads."
        say(verbose and self.truncated > 0, cut)
        unknown = f"{self.unreadable:,} of {self.rows:,} rows are largely in characters that the model does not know."
        say(verbose and self.unreadable > 0, unknown)


def unreadable(predictor: Predictor, rows: Sequence[Row]) -> np.ndarray:
    """Return, for each row, whether every local model of `predictor` turns much of it into the unknown token.

    A byte-level tokenizer spells out any text, whether or not its model knows the script, so it is not asked.
    """
    tokenizers = [model.tokenizer for model in local_models(predictor) if not model.tokenizer.is_byte_level]
    each = [tokenizer.unreadable(list(map(row_text, rows))) for tokenizer in tokenizers]
    return np.all(each, axis=0) if each else np.zeros(len(rows), bool)


def can_read(predictor: Predictor, rows: Sequence[Row]) -> bool:
    """Return whether few enough of the rows are unreadable, judging by an evenly spaced sample."""
    sample = rows[:: len(rows) // _ROWS_JUDGED + 1]
    return sum(unreadable(predictor, sample)) <= _MOST_UNREADABLE * len(sample)


def require_readable(predictor: Predictor, rows: Sequence[Row]) -> None:
    """Raise an error if any local model of `predictor` cannot read enough of the rows."""
    for member in local_models(predictor):
        if not can_read(member, rows):
            example = next(row_text(row) for row in rows if unreadable(member, [row])[0])
            raise JaxpromptError(
                f"{member.source.name} does not know the characters of texts such as {listing([example])}, so it "
                "cannot learn from them. Choose a multilingual model, such as FacebookAI/xlm-roberta-base."
            )


def check_training_rows(verbose: bool, predictor: Predictor, rows: Sequence[Row]) -> None:
    """Raise an error if a model cannot read the rows, and report how many rows are truncated."""
    require_readable(predictor, rows)
    report_coverage(verbose, predictor, rows)


def report_coverage(verbose: bool, predictor: Predictor, rows: Sequence[Row]) -> None:
    """Report how many of the rows are truncated or unreadable."""
    (counts := Coverage(predictor)).add(rows)
    counts.report(verbose)
