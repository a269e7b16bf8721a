"""`auto`: which models read the rows, under which prompt, and how far each is believed. docs/auto.md describes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows, row_text
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.options import Options
from jaxprompt.predictors import coverage, features
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.stacked_probe import StackedProbe
from jaxprompt.progress import progress_bar
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.questions import questions
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies.auto import explaining, stacking
from jaxprompt.strategies.auto import probes as evidence
from jaxprompt.strategies.auto.probes import Probe, Targets
from jaxprompt.strategies.auto.settings import NO_ENCODERS, Auto
from jaxprompt.strategies.auto.stacking import LabelledFeatures, StackingWeights
from jaxprompt.strategies.training_data import TrainingData

ENCODER = "intfloat/e5-small-v2"
ENCODER_FOR_MANY_CLASSES = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ANSWERER, SMALL_ANSWERER = "google/flan-t5-base", "google/flan-t5-small"
_MANY_CLASSES = 9
_ROWS_TO_CHOOSE_ON, _LEAST_OF_A_CLASS = 128, 3
_ROWS_TO_WEIGH_ON = 8192
_MOST_UNLABELLED = 2000
_MOST_ANSWERS = 8
_DECISIVE = 0.7  # the share of a model's answers that its few likeliest must have, to be taken as label words


class ReaderFeatures(NamedTuple):
    """A reader, and what it has made of the rows."""

    reader: PromptModel
    train: np.ndarray
    dev: np.ndarray
    names: np.ndarray | None
    """`[C, D]` each class's words, as vectors."""


class Candidate(NamedTuple):
    readings: list[ReaderFeatures]
    evidence: list[Probe]
    stacking_weights: StackingWeights
    train: LabelledFeatures
    found_words: list[str] | None


def training_options(options: Options) -> list[str]:
    """Those given that only make sense when weights are tuned, or when the model is not one that runs here."""
    names = ("steps", "learning_rate", "batch_size", "train_layers", "views", "endpoint", "probabilities")
    given = [name for name in names if (value := getattr(options, name)) is not None and np.size(value)]
    several, template = len(prompting.member_options(options)) > 1, prompting.given_template(options)
    given += ["recipe"] * (options.recipe != Options.recipe) + ["several templates"] * several
    return given + ["several masks"] * bool(template and template.masks > 1 and not options.method)


def fit(options: Options, settings: Auto, known: TrainingData, pool: Sequence[Row]) -> StackedProbe:
    if unused := training_options(options):
        raise JaxpromptError(f"The method 'auto' tunes no weights. Leave out {listing(unused)}, or name another.")
    train = known.train
    assert train is not None
    names = words_from_names(known.classes)
    words = list(known.words.values()) if known.words else [(name,) for name in names] if names else None
    kept, rivals = _readers(options, settings, known, [own[0] for own in words] if words else None)
    chosen_here = not (options.model or options.template or settings.encoders or settings.prompt)
    if chosen_here and not all(coverage.can_read(reader, train.rows) for reader in [*kept, *rivals[:1]]):
        kept, rivals = _readers(options, replace(settings, encoders=MULTILINGUAL_ENCODER, prompt=False), known, None)
    for reader in [*kept, *rivals[:1]]:
        coverage.require_readable(reader, train.rows)
    chooser = _CandidateFitter(options, known, words)

    sample = _sample(chooser.targets(train), options.seed) if rivals[1:] else np.arange(len(train.rows))
    dev = known.dev and known.dev.only(_sample(chooser.targets(known.dev), options.seed, most=4 * _ROWS_TO_CHOOSE_ON))
    readings = chooser.read([*rivals, *kept], train.only(sample).rows, dev.rows if dev else [])
    teams = [[rival, *readings[len(rivals) :]] for rival in readings[: len(rivals)]] or [readings]
    tried = [chooser.judge(team, train.only(sample), dev) for team in teams]
    best = min(tried, key=lambda candidate: candidate.stacking_weights.loss)

    readers = [reading.reader for reading in best.readings]
    if len(rest := np.setdiff1d(np.arange(len(train.rows)), sample)):
        order = np.argsort(np.concatenate([sample, rest]))
        whole = [
            own._replace(train=np.concatenate([own.train, more])[order])
            for own, more in zip(best.readings, chooser.features(readers, train.only(rest).rows), strict=True)
        ]
        best = chooser.judge(whole, train, dev)
    head = stacking.combine(best.evidence, best.stacking_weights, best.train)
    if pool:
        drawn = np.random.default_rng(options.seed).permutation(len(pool))[:_MOST_UNLABELLED].tolist()
        unlabelled = np.concatenate(chooser.features(readers, [pool[at] for at in drawn]), axis=1)
        head = stacking.self_trained(best.evidence, best.stacking_weights, best.train, head, unlabelled)
    head = head.times(best.stacking_weights.inverse_temperature)

    task = replace(readers[0].task, method=compose(settings), sets=known.sets)
    used = words if any(reading.names is not None for reading in best.readings) else None
    stacked = StackedProbe(task, readers, head, explaining.explain(options, settings, known, used, best, tried))
    coverage.check_training_rows(options.verbose, stacked, train.rows)
    return stacked


def _readers(
    options: Options, settings: Auto, known: TrainingData, words: Sequence[str] | None
) -> tuple[list[PromptModel], list[PromptModel]]:
    """Those that always read, and the rivals of which one joins them."""
    layout = prompting.given_layout(options)
    fields, template = (("text",), None) if layout else (known.fields, prompting.given_template(options))
    asked_for, pair = bool(template or options.model or settings.prompt), len(fields) > 1 and not template
    settings.require(
        settings.prompt is not False or not (template or options.model), "a model or template needs prompt"
    )
    prompts = asked_for or (settings.prompt is None and (pair or not settings.fast or settings.encoders == NO_ENCODERS))

    def new(model: object, method: str, text: str, sibling: PromptModel | None = None) -> PromptModel:
        own = replace(options, model=str(model), method=method, template=None, words=None)
        text = text.replace("{text}", layout, 1) if layout else text
        return planning.new_reader(own, parse_template(text), known.classes, sibling)

    def encoder(name: str) -> PromptModel:
        reader = new(name, "finetune", texts := " ".join(f"{{{field}}}" for field in fields))
        modules = read_sentence_modules(reader.source)
        reader = new(name, "finetune", modules.prefix.replace("{", "{{").replace("}", "}}") + texts, reader)
        reader.sentence_modules = modules
        return reader

    # An encoder says what a pair is about, which is seldom what is asked of it.
    default = NO_ENCODERS if pair and prompts else ENCODER
    kept = [encoder(name.strip()) for name in (settings.encoders or default).split(",") if name != NO_ENCODERS]
    if not prompts:
        return kept, []
    model = options.model or (SMALL_ANSWERER if settings.fast else ANSWERER)
    generic = compose("cloze").framing.template(template, fields).text
    first = new(model, "cloze", "{text} {mask}" if template is None else generic)
    if template or first.source.config.kind == "masked":
        rivals = [new(model, "cloze", generic, first)]
    else:
        rivals = [new(model, "cloze", text, first) for text in questions(fields, words)]
    if len(known.classes) >= _MANY_CLASSES and not (asked_for or pair or settings.encoders):
        rivals.append(encoder(ENCODER_FOR_MANY_CLASSES))
    return kept, rivals


class _CandidateFitter:
    def __init__(self, options: Options, known: TrainingData, words: Sequence[Sequence[str]] | None) -> None:
        self.options, self.known, self.words, self.exclusive = options, known, words, known.sets is None

    def targets(self, data: LabelledRows) -> Targets:
        matrix = np.arange(len(self.known.classes)) == data.labels[:, None] if self.exclusive else data.labels
        return Targets(matrix.astype(np.float32), self.exclusive)

    def features(self, readers: Sequence[PromptModel], rows: Sequence[Row]) -> list[np.ndarray]:
        with progress_bar(self.options.verbose, "ReaderFeatures", len(rows) * len(readers), "prompt") as bar:
            return features.read_features(readers, rows, bar.update)

    def read(self, readers: Sequence[PromptModel], train: Sequence[Row], dev: Sequence[Row]) -> list[ReaderFeatures]:
        return [
            ReaderFeatures(reader, own[: len(train)], own[len(train) :], self._name_vectors(reader))
            for reader, own in zip(readers, self.features(readers, [*train, *dev]), strict=True)
        ]

    def judge(self, readings: list[ReaderFeatures], train: LabelledRows, dev: LabelledRows | None) -> Candidate:
        known = LabelledFeatures(np.concatenate([own.train for own in readings], axis=1), self.targets(train))
        checking = dev and LabelledFeatures(np.concatenate([own.dev for own in readings], axis=1), self.targets(dev))
        pieces, found_words = _evidence(readings, known)
        places = _sample(known.targets, self.options.seed, _ROWS_TO_WEIGH_ON)
        some = LabelledFeatures(known.features[places], known.targets.only(places))
        folds = stacking.assign_folds(some.targets, list(map(row_text, train.only(places).rows)), self.options.seed)
        return Candidate(readings, pieces, stacking.weigh(pieces, some, folds, checking), known, found_words)

    def _name_vectors(self, reader: PromptModel) -> np.ndarray | None:
        """A name such as "duplicate" is no answer to a question about a pair, unless the prompt offers it."""
        if not (words := self.words):
            return None
        template = reader.task.template
        offered = self.known.words or all(own[0] in template.text for own in words)
        pair = len(template.fields) > 1 and not prompting.given_layout(self.options)
        if pair and not (offered and features.is_prompted(reader)):
            return None
        vectors = iter(features.word_vectors(reader, [word for own in words for word in own]))
        return np.stack([np.mean([next(vectors) for _ in own], axis=0) for own in words])


def _evidence(readings: Sequence[ReaderFeatures], known: LabelledFeatures) -> tuple[list[Probe], list[str] | None]:
    """With each class's likeliest answer, if the model keeps to a few. None of the projections depends on a label."""
    pieces, by_name, found_words, start = [], [], None, 0
    (matrix, exclusive), width = known.targets, known.features.shape[1]
    for at, (reader, own, _, names) in enumerate(readings):
        half, prompted = features.split_features(reader, own)[0].shape[1], features.is_prompted(reader)
        first, second = slice(start, start + half), slice(start + half, start := start + own.shape[1])
        titles = ("answer state", "text states") if prompted else ("embedding", "middle layer")
        for title, part in zip(titles, (first, second), strict=True):
            pieces.append(Probe(at, f"regression on the {title}", evidence.ridge, part))
            pieces += [Probe(at, f"discriminant on the {title}", evidence.discriminant, part)] * exclusive
        if names is not None:
            projection = evidence.word_projection(own[:, :half], names)
            pieces.append(Probe(at, "label words", evidence.as_named, first, projection))
            by_name.append(np.pad(projection, ((first.start, width - first.stop), (0, 0))))
        if prompted and exclusive:
            answers, vectors, share = features.likeliest_answers(
                reader, own, np.clip(matrix.shape[1], 3, _MOST_ANSWERS)
            )
            if share >= _DECISIVE:
                projection = evidence.word_projection(own[:, :half], vectors)
                pieces.append(piece := Probe(at, "pattern of answers", evidence.nearest_mean, first, projection))
                means = evidence.nearest_mean(piece.inputs(known.features), known.targets).weights
                found_words = [answers[best] for best in means.argmax(axis=0).tolist()]
    if by_name and exclusive:
        together = np.concatenate(by_name, axis=1)
        pieces.append(Probe(None, "pattern of label words", evidence.nearest_mean, slice(None), together))
    return pieces, found_words


def _sample(targets: Targets, seed: int, most: int = _ROWS_TO_CHOOSE_ON) -> np.ndarray:
    """About `most` places, in order, with a few of every class."""
    order = np.random.default_rng(seed).permutation(len(targets.matrix))
    few = [order[column[order] > 0][:_LEAST_OF_A_CLASS] for column in targets.matrix.T]
    chosen = np.unique(np.concatenate(few))
    return np.union1d(chosen, order[~np.isin(order, chosen)][: max(0, most - len(chosen))])
