"""The basic strategy, which trains one model with one template and any components."""

from dataclasses import dataclass
from typing import Any

from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.prompt_model import PromptModel, local_models
from jaxprompt.progress import progress_bar, say, summary
from jaxprompt.strategies import planning, prompting, training
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData, with_rows_from_words


@dataclass(frozen=True)
class Tuning(Strategy):
    """Train one model on the labelled rows, with the components that `method` lists.

    With no labelled rows, the components learn from the unlabelled texts, or else the model predicts zero-shot.
    Other strategies can call `Tuning().fit` for their inner fits, because it ignores any strategy in `method`.
    """

    name = "tuning"
    needs_labels, takes_weights = False, True

    def takes_unlabelled(self, options: Options, labelled: bool) -> bool:
        return any(part.takes_support if labelled else part.learns_unlabelled for part in compose(options.method))

    def fit(self, data: TrainingData, runtime: Runtime) -> Predictor:
        options = runtime.options
        if len(prompting.member_options(options)) > 1:
            name = (compose(options.method).algorithm or self).name
            raise JaxpromptError(f"The method {name!r} tunes one model at a time, so give it only one template.")
        if data.train is None:
            planning.require_zero_shot(options, unlabelled=bool(data.unlabelled))
        predictor = runtime.model or planning.new_predictor(
            options, data.fields, data.classes, data.words, labelled=data.train is not None
        )
        if data.train is None:
            return _without_labels(predictor, data, runtime)
        check_training_rows(options.verbose, predictor, data.train.rows)
        if models := local_models(predictor):
            job = training_job(models[0], data, options)
            predictor.place(options, job.recipe.train_layers)
            say(options.verbose, summary(training.fit_one(job, runtime).history))
        elif any(part.keeps_examples for part in predictor.task.method):
            training.fit_frozen(predictor, data.train, data.dev)
        else:
            raise JaxpromptError("This model has no weights to train. Use the method 'in-context' or 'cotrain'.")
        return predictor


def training_job(model: PromptModel, data: TrainingData, options: Options) -> TrainingJob:
    """Describe the training that `Tuning.fit` does, so that a sweep can run several such jobs side by side."""
    rows, model.support = rows_to_train_on(model, data), data.unlabelled
    recipe = planning.choose_recipe(options, len(rows.rows), model.source.config.depth)
    return TrainingJob(model, rows, recipe, data.dev, data.metric)


def rows_to_train_on(predictor: Predictor, data: TrainingData) -> LabelledRows:
    """Return the labelled rows, with the label words as extra rows for any class that has no rows.

    No rows are added if the method stores its examples, because stored examples are shown to users.
    """
    stores = any(part.keeps_examples for part in predictor.task.method)
    rows = (data if stores else with_rows_from_words(data)).train
    assert rows is not None
    return rows


def _without_labels(predictor: Any, data: TrainingData, runtime: Runtime) -> Predictor:
    """Let the components learn from the unlabelled texts, if there are any, and return the predictor."""
    if rows := data.unlabelled:
        if runtime.options.probabilities:
            raise JaxpromptError(
                "Saved probabilities come with their own calibration, so they take no unlabelled texts."
            )
        check_training_rows(runtime.options.verbose, predictor, rows)
        with progress_bar(runtime.options.verbose, "Labelling", len(rows), "row") as bar:
            for part in predictor.task.method:
                part.learn_unlabelled(predictor, rows, lambda done: (bar.update(done), runtime.tick()))
    return predictor
