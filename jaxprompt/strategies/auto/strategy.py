"""The `auto` strategy, which chooses frozen models and a prompt, and stacks probes on them. See docs/auto.md."""

from dataclasses import dataclass, replace

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.options import TRAINING_OPTIONS, Options, given_options
from jaxprompt.predictors import coverage
from jaxprompt.predictors.stacked.probe import StackedProbe
from jaxprompt.progress import say
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto import explaining, stacking
from jaxprompt.strategies.auto.candidates import ROWS_TO_CHOOSE_ON, CandidateFitter, sample_indices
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
    kept, rivals, feature_settings = choose_readers(
        options, settings, data, [choices[0] for choices in words] if words else None
    )
    fitter = CandidateFitter(runtime, data, words, feature_settings)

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
    if pool:
        texts = [pool[at] for at in np.random.default_rng(options.seed).permutation(len(pool))[:_MOST_UNLABELLED]]
        unlabelled = fitter.joined(fitter.features(readers, texts), texts)
        head, shares = learn_from_unlabelled(best.probes, best.stacking_weights, best.train, unlabelled)
    else:
        head, shares = stacking.combine(best.probes, best.stacking_weights, best.train), None
        head = head.times(best.stacking_weights.inverse_temperature)

    given_words = data.words and tuple(data.words.values())
    task = replace(readers[0].task, method=compose(settings), words=given_words or None, sets=data.sets)
    used = words if any(reading.names is not None or reading.answers is not None for reading in best.readings) else None
    explanation = explaining.explain(options, settings.multi_label, data, used, best, tried, feature_settings)
    explanation["class_shares"] = explaining.by_class(data, shares)
    params = {CLASS_VECTORS: np.ascontiguousarray(head.weights.T), CLASS_BIASES: head.biases}
    stacked = StackedProbe(task, readers, params, explanation, options.model is not None, feature_settings)
    coverage.report_coverage(options.verbose, stacked, train.rows)
    return stacked
