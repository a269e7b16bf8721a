"""GenPET (Schick and Schütze 2021): prompted teachers write targets, and a student learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from jaxprompt.methods.core.method import STRATEGY_SLOT, Method
from jaxprompt.options import Writing
from jaxprompt.predictors.text_generator import Pairs, TextGenerator
from jaxprompt.progress import progress_bar, say
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import generation
from jaxprompt.strategies.runtime import Runtime


@dataclass(frozen=True)
class GenPet(Method):
    """Let a generator with several templates write targets for unlabelled inputs, and train a student on them."""

    name = "genpet"
    writes = needs_unlabelled = True

    samples: int = 2
    """The number of targets to sample for each unlabelled input, from the teacher's candidates for it."""
    drop: float = 0.2
    """The fraction of all candidates to discard before sampling. Those with the lowest scores are discarded."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.drop < 1, "drop must be below 1")

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT}

    def distil(
        self,
        teacher: TextGenerator,
        data: Pairs,
        dev: Pairs | None,
        pool: Sequence[Row],
        writing: Writing,
        runtime: Runtime,
    ) -> TextGenerator:
        """Return a student that is trained on `data` and on the targets that `teacher` writes for `pool`.

        The student uses the teacher's first template.
        """
        options, decoding = runtime.options, generation.decoding_of(writing)
        with progress_bar(options.verbose, "Writing", len(pool) * len(teacher.template_encoders), "text") as bar:
            found = teacher.candidates(pool, decoding, writing.stop, options.seed, bar.update)
        candidates = [{written.text: score for written, score in scores.items()} for scores in found]
        drawn = self.draw_targets(candidates, np.random.default_rng([options.seed, 12]))
        taught = [(row, text) for row, texts in zip(pool, drawn, strict=True) for text in texts if text]
        both = Pairs([*data.rows, *(row for row, _ in taught)], [*data.targets, *(text for _, text in taught)])
        say(
            options.verbose, f"The student learns from {len(data.rows):,} given texts and {len(taught):,} written ones."
        )
        generation.tune(student := teacher.for_task(teacher.task), runtime, both, dev)
        return student

    def draw_targets(self, candidates: Sequence[dict[str, float]], random: Generator) -> list[list[str]]:
        """Sample targets for each input, from the softmax of its candidates' scores.

        An input whose candidates were all dropped gets none.
        """
        scores = sorted(score for by_text in candidates for score in by_text.values())
        least = scores[int(self.drop * len(scores))]
        kept = [{text: score for text, score in by_text.items() if score >= least} for by_text in candidates]
        return [
            [list(by_text)[at] for at in random.choice(len(by_text), self.samples, p=softmax(list(by_text.values())))]
            if by_text
            else []
            for by_text in kept
        ]
