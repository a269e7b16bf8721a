"""Generating and scoring texts with a generative backbone and one or more templates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary
from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.training.objective import Labelled, Objective, Stage, Term, TextLoss, interleave
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.heads import WordHead
from jaxprompt.methods.core.memory import row_mark
from jaxprompt.models import Source
from jaxprompt.predictors.base import Predictor, require_finite
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import Template, parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.writing import TargetTemplateEncoder, open_ended


class Pairs(NamedTuple):
    """Input rows, and the target text of each row."""

    rows: Sequence[Row]
    targets: Sequence[str]


class Text(NamedTuple):
    """A generated text."""

    text: str
    whole: bool
    """Whether the text ended by itself, rather than being cut off at the token limit."""


class TextGenerator(PromptModel):
    """A generative model with one or more templates, which can generate texts, score them and train on them."""

    name = "text-generator"

    def __init__(
        self, source: Source, task: Task, templates: Sequence[Template], tokenizer: Tokenizer | None = None
    ) -> None:
        if source.config.kind == "masked":
            raise JaxpromptError(
                f"{source.name} is a masked language model, which cannot write text. "
                "Use a generative model, such as google/flan-t5-base."
            )
        super().__init__(source, replace(task, template=open_ended(templates[0], source)), tokenizer)
        self.head, self.templates = WordHead(needs_vocabulary=True), templates
        softened = [open_ended(template, source) for template in templates]
        for part in task.method:
            softened = [part.soften(template, self.tokenizer) for template in softened]
        if len({sum(piece.count for piece in template.soft) for template in softened}) > 1:
            raise JaxpromptError(
                "The templates share their trained tokens, so each needs as many {soft} as the others."
            )
        self.template_encoders = [
            TargetTemplateEncoder(soft_template, self.tokenizer, task.max_length, source.config.max_length)
            for soft_template in softened
        ]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "members": [{"template": template.text, "words": None} for template in self.templates]
        }

    @classmethod
    def restore(cls, saved: SavedModel) -> Predictor:
        templates = [parse_template(entry["template"]) for entry in saved.manifest["members"]]
        return saved.on_backbone(lambda source: cls(source, saved.task, templates))

    def for_task(self, task: Task) -> Self:
        return self._sharing(type(self)(self.source, task, [task.template], self.tokenizer))

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(field for template in self.templates for field in template.fields))

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        return np.any(
            [template_encoder.truncates(rows, [[1]]) for template_encoder in self.template_encoders], axis=0
        ).tolist()

    def write(
        self,
        rows: Sequence[Row],
        decoding: Decoding,
        stop: str | None,
        seed: int,
        template_encoders: Sequence[TargetTemplateEncoder] | None = None,
        progress: Progress = no_progress,
    ) -> list[Text]:
        """Generate one text for each row. Each token is chosen from the combined predictions of all the templates."""
        template_encoders, tokenizer = template_encoders or self.template_encoders, self.tokenizer
        problems = list(
            zip(
                *(template_encoder.openings(rows, decoding.most_tokens) for template_encoder in template_encoders),
                strict=True,
            )
        )
        ends = {token for template_encoder in template_encoders for token in template_encoder.ends}
        stops = [token for token, text in enumerate(tokenizer.token_texts) if stop in text] if stop else []
        seeds = [int(np.random.SeedSequence([seed, row_mark(row)]).generate_state(1)[0]) for row in rows]
        vocabulary, texts = new_vocabulary(self.network, [*ends, *stops]), []
        for best, *_ in decode(self.network, self.prediction_params(), problems, decoding, vocabulary, seeds, progress):
            require_finite(np.exp(best.log_probability))
            text = tokenizer.backend.decode([token for token in best.tokens if token not in ends])
            kept, stopped, _ = text.partition(stop) if stop else (text, "", "")
            texts.append(Text(kept.strip(), bool(stopped) or best.tokens[-1] in ends))
        return texts

    def candidates(
        self, rows: Sequence[Row], decoding: Decoding, stop: str | None, seed: int, progress: Progress = no_progress
    ) -> list[dict[Text, float]]:
        """Return, for each row, the text that each template generates, mapped to its score (as in GenPET).

        The score is the text's summed log-probability, averaged over all the templates.
        """
        each = [
            self.write(rows, decoding, stop, seed, [template_encoder], progress)
            for template_encoder in self.template_encoders
        ]
        # Empty texts are dropped if possible, because their summed log-probability would beat every real text's.
        texts = [
            list(dict.fromkeys(one for one in row_texts if one.text) or row_texts[:1])
            for row_texts in zip(*each, strict=True)
        ]
        repeated = [row for row, row_texts in zip(rows, texts, strict=True) for _ in row_texts]
        scores = iter(
            self.log_probs(Pairs(repeated, [one.text for row_texts in texts for one in row_texts]))[..., 0].mean(axis=0)
        )
        return [{one: float(next(scores)) for one in row_texts} for row_texts in texts]

    def log_probs(self, pairs: Pairs, progress: Progress = no_progress) -> np.ndarray:
        """Return a `[templates, N, 2]` array of each target's summed log-probability and its number of tokens."""
        examples = [
            example for template_encoder in self.template_encoders for example in template_encoder.answered(*pairs)
        ]
        return self.run(examples, Network.text_log_probs, progress).reshape(len(self.template_encoders), -1, 2)

    def objective(self, data: Pairs, dev: Pairs | None) -> tuple[Objective, Labelled | None]:
        """Return the training objective and the dev prompts. Each use of a pair takes one template at random."""
        blank, objectives = np.zeros(len(data.rows), int), []
        for encoder in self.template_encoders:
            texts = Labelled(encoder.answered(*data), blank)
            objectives.append(
                Objective(texts.examples, (Stage((Term(TextLoss(), texts.visit, "text"),)),), writes=True)
            )
        prompts = dev and [prompt for encoder in self.template_encoders for prompt in encoder.answered(*dev)]
        return interleave(objectives, self.task.seed), Labelled(prompts, blank[:0]) if prompts else None
