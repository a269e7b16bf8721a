"""BARTScore (Yuan, Neubig and Liu 2021): how likely a model finds one text, given another."""

from collections.abc import Sequence

import numpy as np

from jaxprompt.engine.prediction import Progress
from jaxprompt.errors import JaxpromptError
from jaxprompt.predictors.base import require_finite
from jaxprompt.predictors.text_generator import Pairs, TextGenerator


def bartscore(
    generator: TextGenerator, pairs: Pairs, direction: str, phrases: Sequence[str], progress: Progress
) -> np.ndarray:
    """Return each pair's mean token log-probability, averaged over templates, directions and `phrases`.

    Each phrase is put at the start of the target. The "backward" direction scores the source given the target.
    """
    sides = [] if direction == "backward" else [pairs]
    if direction != "forward":
        field, *others = generator.fields
        if others:
            raise JaxpromptError("Only templates of one field can be scored backward. Use the direction 'forward'.")
        sides.append(Pairs([{field: target} for target in pairs.targets], [row[field] for row in pairs.rows]))
    openings = [f"{phrase}, " for phrase in phrases] or [""]
    rows = [row for side in sides for _ in openings for row in side.rows]
    targets = [opening + target.strip() for side in sides for opening in openings for target in side.targets]
    found = generator.log_probs(Pairs(rows, targets), progress)
    require_finite(found)
    return (found[..., 0] / found[..., 1]).reshape(-1, len(pairs.rows)).mean(axis=0)
