"""Choosing the frozen models (the readers) that `auto` uses, and the features to take from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import row_text
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.options import MASKED_MODEL, Options
from jaxprompt.predictors import coverage
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked.reading import FeatureSettings
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.questions import can_be_listed, questions
from jaxprompt.prompts.template import Field, parse_template
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies.auto.language import language_mix
from jaxprompt.strategies.auto.settings import NO_ENCODERS, AutoSettings
from jaxprompt.strategies.training_data import TrainingData

ENCODER, TOPIC_ENCODER = "intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_FOR_MANY_CLASSES = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_MODEL = "FacebookAI/xlm-roberta-base"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PROMPTED_MODEL, ANSWERER, SMALL_ANSWERER = MASKED_MODEL, "google/flan-t5-base", "google/flan-t5-small"

_CLOZE_PROMPT = "{text} It is {mask}."
_MANY_CLASSES = 20
_NGRAMS = 4096
_MOST_WINDOWS = 32
_MANY_LONG_ROWS = 0.25
_ROWS_MEASURED = 200


class Readers(NamedTuple):
    """The frozen models of a fit."""

    kept: list[PromptModel]
    """The sentence encoders, which are always used."""
    rivals: list[PromptModel]
    """A language model with each prompt to try. One of these is used, unless there are none."""
    settings: FeatureSettings


def choose_readers(
    options: Options, settings: AutoSettings, data: TrainingData, words: Sequence[str] | None
) -> Readers:
    """Return the models that the user named, or else those that suit the language and the shape of the task."""
    known = [*(data.train.rows if data.train else ()), *data.unlabelled]
    listed = "\n".join(f"{label} {text}" for label, text in (data.descriptions or {}).items())
    known = known or [dict.fromkeys(data.fields, listed)]  # with no texts, the descriptions show the language
    rows = data.train.rows if data.train else known
    is_free = not (options.model or settings.encoders or settings.prompt or prompting.given_template(options))
    language = data.language if is_free else "English"
    if is_free and language == "English":
        language = language_mix(list(map(row_text, known)))
    kept, rivals = _build(options, settings, data, words) if language == "English" else ([], [])
    # A text of one or two characters can be too short to identify, but the English tokenizers do not know it.
    if language != "English" or (is_free and not all(coverage.can_read(model, rows) for model in (*kept, *rivals[:1]))):
        learns = bool(data.train or data.unlabelled)  # without rows, only a sentence encoder can match a description
        encoders = [*[MULTILINGUAL_MODEL] * (learns and not settings.fast), MULTILINGUAL_ENCODER]
        encoders += [ENCODER] * (language == "mixed")
        ngrams = learns and settings.ngrams is not False
        settings = replace(settings, encoders=",".join(encoders), prompt=False, ngrams=ngrams)
        kept, rivals = _build(options, settings, data, None)
    # In a file of mixed languages, it is enough that one of the encoders reads every script.
    for reader in [*([] if any(coverage.can_read(encoder, rows) for encoder in kept) else kept), *rivals[:1]]:
        coverage.require_readable(reader, rows)
    return Readers(kept, rivals, _feature_settings(options, settings, [*rivals[:1], *kept], rows))


def _build(
    options: Options, settings: AutoSettings, data: TrainingData, words: Sequence[str] | None
) -> tuple[list[PromptModel], list[PromptModel]]:
    layout = prompting.given_layout(options)
    fields, template = (("text",), None) if layout else (data.fields, prompting.given_template(options))
    asked_for, pair = bool(template or options.model or settings.prompt), len(fields) > 1 and not template
    if settings.prompt is False and (template or options.model):
        raise JaxpromptError("auto:prompt=false cannot be used with --model or --template. Remove one of them.")
    # Many classes differ by topic, which a larger sentence encoder tells apart better than a prompt does.
    many = len(data.classes) >= _MANY_CLASSES or bool(data.descriptions and not can_be_listed(words))
    many = many and not (asked_for or pair or settings.encoders or settings.fast)
    pays = pair or settings.encoders == NO_ENCODERS or not (settings.fast or many)
    prompts = asked_for or (settings.prompt is None and pays)

    def new(model: object, method: str, text: str, sibling: PromptModel | None = None) -> PromptModel:
        reader_options = replace(options, model=str(model), method=method, template=None, words=None)
        text = text.replace("{text}", layout, 1) if layout else text
        return planning.new_reader(reader_options, parse_template(text), data.classes, sibling)

    def encoder(name: str) -> PromptModel:
        reader = new(name, "finetune", texts := " ".join(f"{{{field}}}" for field in fields))
        modules = read_sentence_modules(reader.source)
        reader = new(name, "finetune", modules.prefix.replace("{", "{{").replace("}", "}}") + texts, reader)
        reader.sentence_modules = modules
        return reader

    if settings.encoders:
        encoders = settings.encoder_names
    elif pair and prompts:  # A sentence encoder captures the topic of a pair, but pair tasks are seldom about that.
        encoders = []
    elif many and data.descriptions:
        encoders = [ENCODER, ENCODER_FOR_MANY_CLASSES, TOPIC_ENCODER]
    else:
        encoders = [ENCODER] if settings.fast else [ENCODER, ENCODER_FOR_MANY_CLASSES if many else TOPIC_ENCODER]
    kept = list(map(encoder, encoders))
    if not prompts:
        return kept, []
    # A pair, a question that the user wrote, or a choice with no rows to learn from needs an instruction-tuned model.
    instructed = pair or template or data.descriptions
    model = options.model or (SMALL_ANSWERER if settings.fast else ANSWERER if instructed else PROMPTED_MODEL)
    cloze = compose("cloze").framing.template(template, fields).text if template or pair else _CLOZE_PROMPT
    first = new(model, "cloze", cloze if template else "{text} {mask}")
    as_cloze = template or first.source.config.kind == "masked"
    texts = [cloze] if as_cloze else questions(fields, words)[: 1 if data.descriptions and not pair else None]
    return kept, [new(model, "cloze", text, first) for text in texts]


def _feature_settings(
    options: Options, settings: AutoSettings, readers: Sequence[PromptModel], rows: Sequence[Row]
) -> FeatureSettings:
    """Decide how long texts are read. They are truncated in a pair, and if the user has said how to cut them."""
    first, ngrams = readers[0], _NGRAMS if settings.ngrams else 0
    fields = [piece for piece in first.task.template.pieces if isinstance(piece, Field)]
    is_pair = len(first.fields) > 1 and not prompting.given_layout(options)
    if is_pair or options.max_length or any(field.max_tokens or field.keeps != "start" for field in fields):
        return FeatureSettings(ngrams=ngrams)
    sample = rows[:: len(rows) // _ROWS_MEASURED + 1]
    return FeatureSettings(_MOST_WINDOWS, sum(first.truncates(sample)) >= _MANY_LONG_ROWS * len(sample), ngrams)
