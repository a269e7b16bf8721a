"""The `auto` strategy, which chooses frozen models and a prompt, and stacks probes on them. See docs/auto.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.options import TRAINING_OPTIONS, Options, given_options
from jaxprompt.predictors import coverage
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked_probe import StackedProbe
from jaxprompt.progress import say
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.prompts.questions import questions
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies.auto import explaining, stacking
from jaxprompt.strategies.auto.candidates import ROWS_TO_CHOOSE_ON, CandidateFitter, sample_indices
from jaxprompt.strategies.auto.explaining import NO_ENCODERS
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData, with_rows_from_words

ENCODER = "intfloat/e5-small-v2"
ENCODER_FOR_MANY_CLASSES = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ANSWERER, SMALL_ANSWERER = "google/flan-t5-base", "google/flan-t5-small"
_MANY_CLASSES = 9
_MOST_UNLABELLED = 2000


@dataclass(frozen=True)
class Auto(Strategy):
    """Fit linear probes on the features of frozen models, and weigh them by cross-validation. No prompt is needed."""

    name = "auto"
    stands_alone = writes_prompts = True
    unused_options = (*TRAINING_OPTIONS, "recipe")

    fast: bool = False
    """Whether to use only one small model, for speed."""
    encoders: str = ""
    """The names or folders of the sentence encoders, separated by commas, or "none". By default `auto` chooses."""
    prompt: bool | None = None
    """Whether to also use the features of a prompted language model. By default `auto` chooses."""
    multi_label: bool | None = None
    """Whether a row may have several labels. By default the labels decide."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.prompt is not False or self.encoders != NO_ENCODERS,
            "prompt=false and encoders=none leave no model to read the texts. Remove one of them",
        )

    @property
    def several_labels(self) -> bool | None:
        return self.multi_label

    def backbones(self, options: Options) -> list[str]:
        named = [options.model, *map(str.strip, self.encoders.split(","))]
        return [str(name) for name in named if name and name != NO_ENCODERS]

    def fit(self, data: TrainingData, runtime: Runtime) -> StackedProbe:
        if unused := tuning_options(runtime.options):
            raise JaxpromptError(
                f"The method 'auto' tunes no weights. Leave out {listing(unused)}, or name another method."
            )
        probe = _fit(self, data, runtime)
        say(runtime.options.verbose, explaining.as_text(probe.explanation or {}))
        return probe


def tuning_options(options: Options) -> list[str]:
    """Return the given options that `auto` cannot use, because they are for tuning a model or for an API."""
    given = given_options(options, (*TRAINING_OPTIONS, "views", "endpoint", "probabilities"))
    several, template = len(prompting.member_options(options)) > 1, prompting.given_template(options)
    given += ["recipe"] * (options.recipe != Options.recipe) + ["several templates"] * several
    return given + ["several masks"] * bool(template and template.masks > 1 and not options.method)


def _fit(settings: Auto, data: TrainingData, runtime: Runtime) -> StackedProbe:
    """Choose the best candidate on a sample of the rows, refit it on all rows, and return it as one predictor."""
    options, pool, train = runtime.options, data.unlabelled, with_rows_from_words(data).train
    assert train is not None
    names = words_from_names(data.classes)
    words = list(data.words.values()) if data.words else [(name,) for name in names] if names else None
    kept, rivals = _readers(options, settings, data, [choices[0] for choices in words] if words else None)
    chosen_here = not (options.model or options.template or settings.encoders or settings.prompt)
    if chosen_here and not all(coverage.can_read(reader, train.rows) for reader in [*kept, *rivals[:1]]):
        kept, rivals = _readers(options, replace(settings, encoders=MULTILINGUAL_ENCODER, prompt=False), data, None)
    for reader in [*kept, *rivals[:1]]:
        coverage.require_readable(reader, train.rows)
    fitter = CandidateFitter(runtime, data, words)

    sample = sample_indices(fitter.targets(train), options.seed) if rivals[1:] else np.arange(len(train.rows))
    dev = data.dev and data.dev.only(sample_indices(fitter.targets(data.dev), options.seed, most=4 * ROWS_TO_CHOOSE_ON))
    readings = fitter.read([*rivals, *kept], train.only(sample).rows, dev.rows if dev else [])
    teams = [[rival, *readings[len(rivals) :]] for rival in readings[: len(rivals)]] or [readings]
    tried = [fitter.judge(team, train.only(sample), dev) for team in teams]
    best = min(tried, key=lambda candidate: candidate.stacking_weights.loss)

    readers = [reading.reader for reading in best.readings]
    if len(rest := np.setdiff1d(np.arange(len(train.rows)), sample)):
        order = np.argsort(np.concatenate([sample, rest]))
        whole = [
            extracted._replace(train=np.concatenate([extracted.train, more])[order])
            for extracted, more in zip(best.readings, fitter.features(readers, train.only(rest).rows), strict=True)
        ]
        best = fitter.judge(whole, train, dev)
    head = stacking.combine(best.probes, best.stacking_weights, best.train)
    if pool:
        drawn = np.random.default_rng(options.seed).permutation(len(pool))[:_MOST_UNLABELLED].tolist()
        unlabelled = np.concatenate(fitter.features(readers, [pool[at] for at in drawn]), axis=1)
        head = stacking.self_trained(best.probes, best.stacking_weights, best.train, head, unlabelled)
    head = head.times(best.stacking_weights.inverse_temperature)

    given_words = data.words and tuple(data.words.values())
    task = replace(readers[0].task, method=compose(settings), words=given_words or None, sets=data.sets)
    used = words if any(reading.names is not None for reading in best.readings) else None
    explanation = explaining.explain(options, settings.multi_label, data, used, best, tried)
    params = {CLASS_VECTORS: np.ascontiguousarray(head.weights.T), CLASS_BIASES: head.biases}
    stacked = StackedProbe(task, readers, params, explanation, options.model is not None)
    coverage.check_training_rows(options.verbose, stacked, train.rows)
    return stacked


def _readers(
    options: Options, settings: Auto, data: TrainingData, words: Sequence[str] | None
) -> tuple[list[PromptModel], list[PromptModel]]:
    """Return the frozen models that are always used, and the alternatives from which one more is chosen."""
    layout = prompting.given_layout(options)
    fields, template = (("text",), None) if layout else (data.fields, prompting.given_template(options))
    asked_for, pair = bool(template or options.model or settings.prompt), len(fields) > 1 and not template
    if settings.prompt is False and (template or options.model):
        raise JaxpromptError("auto:prompt=false cannot be used with --model or --template. Remove one of them.")
    prompts = asked_for or (settings.prompt is None and (pair or not settings.fast or settings.encoders == NO_ENCODERS))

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

    # A sentence encoder captures the topic of a pair of texts, but pair tasks are seldom about the topic.
    default = NO_ENCODERS if pair and prompts else ENCODER
    kept = [encoder(name) for name in map(str.strip, (settings.encoders or default).split(",")) if name != NO_ENCODERS]
    if not prompts:
        return kept, []
    model = options.model or (SMALL_ANSWERER if settings.fast else ANSWERER)
    generic = compose("cloze").framing.template(template, fields).text
    first = new(model, "cloze", "{text} {mask}" if template is None else generic)
    if template or first.source.config.kind == "masked":
        rivals = [new(model, "cloze", generic, first)]
    else:
        rivals = [new(model, "cloze", text, first) for text in questions(fields, words)]
    if len(data.classes) >= _MANY_CLASSES and not (asked_for or pair or settings.encoders):
        rivals.append(encoder(ENCODER_FOR_MANY_CLASSES))
    return kept, rivals
