"""Writing templates with T5 (Gao, Fisch and Chen 2021): it fills the gaps around each training row's label word."""

import re
from collections.abc import Sequence

from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary
from jaxprompt.errors import JaxpromptError
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.encoding import Prompt, Row
from jaxprompt.prompts.template import FILTERS

_MOST_TOKENS, _FIELD_TOKENS = 16, 96


def require_writer(t5: PromptModel, fields: Sequence[str]) -> None:
    """Raise an error unless the model is a T5 model and the rows have one or two fields."""
    if not t5.tokenizer.fills_spans:
        raise JaxpromptError(f"Templates are written by a T5 model, and {t5.source.name} is not one.")
    if len(fields) > 2:
        raise JaxpromptError(f"Templates are written for one text or a pair, and these rows have {len(fields)} fields.")


def write_templates(t5: PromptModel, rows: Sequence[Row], words: Sequence[str], beams: int) -> list[str]:
    """Return the templates that T5 generates by beam search. `words` has each row's label word.

    Each template is decoded for all the rows at once, from their mean logits.
    """
    tokenizer, fields = t5.tokenizer, list(rows[0])
    first, second, last = (tokenizer.backend.token_to_id(f"<extra_id_{number}>") for number in range(3))
    if first is None or second is None or last is None:
        raise JaxpromptError(f"The tokenizer of {t5.source.name} has no <extra_id_0> to mark a gap with.")

    def column(field: str, *filters: str) -> list[list[int]]:
        texts = [row[field].strip()[: 64 * _FIELD_TOKENS] for row in rows]
        for name in filters:
            texts = list(map(FILTERS[name], texts))
        return [ids[:_FIELD_TOKENS] for ids in tokenizer.encode(texts)]

    nothing: list[list[int]] = [[]] * len(rows)
    if len(fields) == 2:
        sides = column(fields[0], "drop_punctuation"), column(fields[1], "lower_first")
        forms = {(f"{{{fields[0]}|drop_punctuation}}", f" {{{fields[1]}|lower_first}}"): sides}
    else:
        texts, slot = column(fields[0], "upper_first"), f"{{{fields[0]}}}"
        forms = {(slot, ""): (texts, nothing), ("", f" {slot}"): (tokenizer.encode(["."]) * len(rows), texts)}

    problems = []
    for befores, afters in forms.values():
        inputs = [
            [*before, first, *word, second, *after, *tokenizer.end]
            for before, word, after in zip(befores, tokenizer.encode(words), afters, strict=True)
        ]
        problems.append(
            tuple(
                Prompt([*ids, tokenizer.answer_start, first], [len(ids) + 1], parts=((len(ids), 0),)) for ids in inputs
            )
        )
    ends = {last, *tokenizer.answer_ends}
    empty = {token for token, text in enumerate(tokenizer.token_texts) if not text.strip() or ".." in text}
    banned = (empty | set(range(len(tokenizer.token_texts), t5.source.config.vocabulary))) - ends - {second}
    decoding = Decoding(_MOST_TOKENS, beams, length_penalty=0.0, form="log-linear")
    written = decode(t5.network, t5.prediction_params(), problems, decoding, new_vocabulary(t5.network, ends, banned))

    def literal(tokens: list[int]) -> str:
        return re.sub("[{}]", r"\g<0>\g<0>", "".join(tokenizer.spell(tokens)).replace("▁", " "))

    templates = []
    for (opening, closing), hypotheses in zip(forms, written, strict=True):
        for *tokens, end in (hypothesis.tokens for hypothesis in hypotheses):
            if end in ends and tokens.count(second) == 1:
                gap = tokens.index(second)
                templates.append(
                    f"{opening}{literal(tokens[:gap])} {{mask}}{literal(tokens[gap + 1 :])}{closing}".strip()
                )
    return [template for template in dict.fromkeys(templates) if ".." not in template]
