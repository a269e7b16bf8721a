"""The `auto` strategy, which chooses frozen models and a prompt, and stacks probes on them. See docs/auto.md."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.options import TRAINING_OPTIONS, Options, given_options
from jaxprompt.predictors import coverage
from jaxprompt.predictors.stacked.probe import CLASS_MEANS, StackedProbe
from jaxprompt.predictors.stacked.reading import FeatureSettings, embeddings
from jaxprompt.progress import say
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto import explaining, stacking
from jaxprompt.strategies.auto.candidates import NO_ROWS, ROWS_TO_CHOOSE_ON, Candidate, CandidateFitter, sample_indices
from jaxprompt.strategies.auto.naming import class_texts, label_words
from jaxprompt.strategies.auto.readers import choose_readers
from jaxprompt.strategies.auto.settings import AutoSettings
from jaxprompt.strategies.auto.unlabelled import learn_from_unlabelled
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData, with_rows_from_words

_MOST_UNLABELLED = 2000


@dataclass(frozen=True)
class Auto(AutoSettings):
    """Fit linear probes on the features of frozen models, and weigh them by cross-validation. No prompt is needed."""

    name = "auto"
    stands_alone = writes_prompts = takes_weights = True
    unused_options = (*TRAINING_OPTIONS, "recipe")

    @property
    def several_labels(self) -> bool | None:
        return self.multi_label

    def backbones(self, options: Options) -> list[str]:
        return [str(name) for name in (options.model, *self.encoder_names) if name]

    def fit(self, data: TrainingData, runtime: Runtime) -> StackedProbe:
        probe = _as_predictor(self, data, runtime.options, choose_candidate(self, data, runtime))
        say(runtime.options.verbose, explaining.as_text(probe.explanation or {}))
        return probe


def tuning_options(options: Options) -> list[str]:
    """Return the given options that `auto` cannot use, because they are for tuning a model or for an API."""
    given = given_options(options, (*TRAINING_OPTIONS, "views", "endpoint", "probabilities"))
    several, template = len(prompting.member_options(options)) > 1, prompting.given_template(options)
    given += ["recipe"] * (options.recipe != Options.recipe) + ["several templates"] * several
    return given + ["several masks"] * bool(template and template.masks > 1 and not options.method)


class Choice(NamedTuple):
    """The best candidate, fitted on all the rows, and those that it was compared with."""

    best: Candidate
    tried: list[Candidate]
    fitter: CandidateFitter


def choose_candidate(settings: Auto, data: TrainingData, runtime: Runtime) -> Choice:
    """Choose the best candidate on a sample of the rows, and refit it on all rows."""
    options, words, texts = runtime.options, label_words(data), class_texts(data)
    if unused := tuning_options(options):
        raise JaxpromptError(
            f"The method 'auto' tunes no weights. Leave out {listing(unused)}, or name another method."
        )
    if data.descriptions:
        _require_one_text(settings, data, options)
    described = dict(zip(data.classes, map(tuple, texts), strict=True)) if texts and data.descriptions else data.words
    joins_fields = bool(prompting.given_layout(options))
    train = with_rows_from_words(data._replace(train=data.train or NO_ROWS, words=described), joins_fields).train
    assert train is not None
    kept, rivals, feature_settings = choose_readers(
        options, settings, data, [choices[0] for choices in words] if words else None
    )
    fitter = CandidateFitter(runtime, data, feature_settings)

    sample = sample_indices(fitter.targets(train), options.seed) if rivals[1:] else np.arange(len(train.rows))
    dev = data.dev and data.dev.only(sample_indices(fitter.targets(data.dev), options.seed, most=4 * ROWS_TO_CHOOSE_ON))
    readings = fitter.read([*rivals, *kept], train.only(sample).rows, dev.rows if dev else [])
    teams = [[rival, *readings[len(rivals) :]] for rival in readings[: len(rivals)]] or [readings]
    tried = [fitter.judge(team, train.only(sample), dev) for team in teams]
    best = min(tried, key=lambda candidate: candidate.stacking_weights.loss)

    if len(rest := np.setdiff1d(np.arange(len(train.rows)), sample)):
        order, readers = np.argsort(np.concatenate([sample, rest])), [reading.reader for reading in best.readings]
        whole = [
            extracted._replace(train=np.concatenate([extracted.train, more])[order])
            for extracted, more in zip(best.readings, fitter.features(readers, train.only(rest).rows), strict=True)
        ]
        best = fitter.judge(whole, train, dev)
    return Choice(best, tried, fitter)


def _require_one_text(settings: Auto, data: TrainingData, options: Options) -> None:
    """Raise an error if descriptions cannot stand in for the rows of this task."""
    if len(data.fields) > 1 and not prompting.given_layout(options):
        raise JaxpromptError(
            f"Descriptions are for rows with one text, and these rows have {listing(data.fields)}. "
            "Join the columns, as in --columns text=Subject,Body, or give words instead."
        )
    if settings.multi_label and data.train is None:
        raise JaxpromptError(
            "To give a row several labels, the model needs some labelled rows as well as descriptions."
        )


def _as_predictor(settings: Auto, data: TrainingData, options: Options, choice: Choice) -> StackedProbe:
    """Learn from any unlabelled texts, and return the chosen candidate's probes as one linear layer."""
    (best, tried, fitter), pool = choice, data.unlabelled
    readers = [reading.reader for reading in best.readings]
    if pool:
        order = np.random.default_rng(options.seed).permutation(len(pool))
        texts = [pool[at] for at in order[:_MOST_UNLABELLED].tolist()]
        head, shares = learn_from_unlabelled(best, fitter.joined(fitter.features(readers, texts), texts))
    else:
        head, shares = stacking.combine(best.probes, best.stacking_weights, best.train), None
        head = head.times(best.stacking_weights.inverse_temperature)

    given_words = data.words and tuple(data.words.values())
    task = replace(readers[0].task, method=compose(settings), words=given_words or None, sets=data.sets)
    is_used = any(reading.names is not None or reading.answers is not None for reading in best.readings)
    used = fitter.words if is_used else None
    explanation = explaining.explain(options, settings.multi_label, data, used, best, tried, fitter.settings)
    explanation["class_shares"] = explaining.by_class(data, None if shares is None else shares.tolist())
    params = {CLASS_VECTORS: np.ascontiguousarray(head.weights.T), CLASS_BIASES: head.biases}
    params[CLASS_MEANS] = _class_means(best, fitter.settings)
    stacked = StackedProbe(task, readers, params, explanation, options.model is not None, fitter.settings)
    coverage.report_coverage(options.verbose, stacked, (data.train or NO_ROWS).rows)
    return stacked


def _class_means(best: Candidate, settings: FeatureSettings) -> np.ndarray:
    """Return the mean embedding of each class's rows. Classes of multi-label data that have no rows are left out."""
    members = best.train.targets.matrix[:, best.train.targets.matrix.any(axis=0)]
    found = embeddings([reading.reader for reading in best.readings], best.train.features, settings)
    return members.T @ found / members.sum(axis=0)[:, None]
