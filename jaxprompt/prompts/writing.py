"""Prompts for text generation, both for sampling a text and for training on a target text."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.models import Source
from jaxprompt.prompts.encoding import MOST_CHARACTERS_PER_TOKEN, Example, Prompt, Row, shorten
from jaxprompt.prompts.generative import GenerativeTemplateEncoder
from jaxprompt.prompts.template import Marker, Template
from jaxprompt.prompts.tokenizer import Tokenizer


def open_ended(template: Template, source: Source) -> Template:
    """Return the template without a final `{mask}`, since the generated text follows the prompt anyway.

    A mask anywhere else is an error, except that T5 can fill one gap inside the prompt.
    """
    pieces = template.pieces[:-1] if template.pieces[-1] is Marker.MASK else template.pieces
    if Marker.MASK in pieces and (template.masks > 1 or source.raw_config["model_type"] != "t5"):
        raise JaxpromptError(
            f"This model writes one text, after its prompt. In the template {template.text!r}, "
            "put {mask} last or leave it out."
        )
    return replace(template, pieces=pieces)


class TargetTemplateEncoder(GenerativeTemplateEncoder):
    """A template encoder for text generation, which leaves room for the generated or target text."""

    def __init__(self, template: Template, tokenizer: Tokenizer, max_length: int, model_length: int) -> None:
        super().__init__(template, tokenizer, max_length, None, ())
        self.model_length = model_length
        causal, last = tokenizer.kind == "causal", template.pieces[-1]
        next_gap = [tokenizer.backend.token_to_id("<extra_id_1>")] if template.masks else []
        self.ends: list[int] = [*filter(None, next_gap), *tokenizer.answer_ends]
        if not self.ends:
            raise JaxpromptError(
                "The model's config.json has no eos_token_id, so generation could never stop. Add one."
            )
        self._opening = [] if causal else tokenizer.start
        self._space = " " * (causal and last is not Marker.SEPARATOR and not str(last)[-1].isspace())

    def openings(self, rows: Sequence[Row], most_tokens: int) -> list[Prompt]:
        """Return the prompts to generate from, truncated to leave room for `most_tokens` new tokens."""
        if self._room_beside(len(self._opening) + most_tokens) < len(self.fields):
            raise JaxpromptError(
                f"max_new_tokens={most_tokens} leaves no room for a prompt in the {self.model_length} tokens "
                "that the model accepts. Lower max_new_tokens."
            )
        prompts = [self._prompt(fields, len(self._opening) + most_tokens) for fields in self.tokenize(rows)]
        return [
            prompt._replace(
                ids=prompt.ids + self._opening, output_positions=[prompt.output_positions[0] + len(self._opening)]
            )
            for prompt in prompts
        ]

    def answered(self, rows: Sequence[Row], targets: Sequence[str]) -> list[Example]:
        """Return examples that score every token of each target, including its start and end tokens.

        A target is never truncated: one that does not fit is an error.
        """
        cut, examples = self.model_length * MOST_CHARACTERS_PER_TOKEN, []
        texts = self.encode_targets([target.strip()[:cut] for target in targets])
        for fields, target, ids in zip(self.tokenize(rows), targets, texts, strict=True):
            answer = [*self._opening, *ids, self.ends[0]]
            if self._room_beside(len(answer)) < len(self.fields) or len(target.strip()) > cut:
                raise JaxpromptError(
                    f"the text {listing([target])} does not fit in the {self.model_length} tokens that the model "
                    "reads. Shorten it, or remove its row."
                )
            prompt = self._prompt(fields, len(answer))
            scored = tuple(enumerate(answer, prompt.output_positions[0]))
            examples.append((prompt._replace(ids=prompt.ids + answer[:-1], scored=scored),))
        return list(examples)

    def encode_targets(self, targets: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode([target and self._space + target for target in targets])

    def _room_beside(self, answer: int) -> int:
        """Return the number of tokens left for the fields when the answer has `answer` tokens.

        A causal model holds the prompt and the answer in one sequence. Other models hold the answer in the decoder.
        """
        room = self.room(self.template.masks)
        if self.tokenizer.kind == "causal":
            return room - max(0, self.max_length + answer - self.model_length)
        return room if answer < self.model_length else 0

    def _prompt(self, fields: Sequence[list[int]], answer: int) -> Prompt:
        return self.join(shorten(fields, self._room_beside(answer), self.fields), [])
