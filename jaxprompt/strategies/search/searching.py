"""Prompt search: propose many prompts, screen them without tuning, then tune the best and rank them on dev rows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows, even_order, new_memory
from jaxprompt.methods.core.protocols import ClassWords
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.methods.supcon import generic_views
from jaxprompt.metrics.scores import accuracy_and_loss
from jaxprompt.options import Options, Searching, check_count, check_trainable
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say
from jaxprompt.prompts.template import fill_soft, parse_template, with_soft_before_mask
from jaxprompt.shell import as_arguments
from jaxprompt.strategies import planning, prompting, training
from jaxprompt.strategies.ensemble import is_ensemble
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.search.screening import PromptScreener
from jaxprompt.strategies.search.templates import require_writer, write_templates
from jaxprompt.strategies.search.triggers import find_triggers
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData

if TYPE_CHECKING:
    import pandas

_KINDS = ("words", "templates", "triggers")
_ROWS_SCREENED, _ROWS_FOR_T5, _ROWS_FOR_TRIGGERS = 256, 32, 48
_TEMPLATES_REWORDED, _FINALISTS_A_TEMPLATE = 3, 2


class PromptCandidate(NamedTuple):
    """A template, and the label words of each class."""

    template: str
    words: ClassWords


def search(options: Options, settings: Searching, data: TrainingData) -> "pandas.DataFrame":
    """Search for prompts, and return a table of the tuned finalists with the best dev accuracy first."""
    import pandas

    find = _checked(options, settings, data)
    assert data.train is not None
    train, dev = (data.train, data.dev) if data.dev else _halves(data.train, options.seed)
    search = _Search(options, settings, data._replace(train=train, dev=dev), train, dev)
    found = search.propose(find)
    finalists = list(dict.fromkeys([*search.given, *search.best(found, settings.finalists)]))
    say(options.verbose, f"Screened {len(found):,} prompts. Tuning {len(finalists)} of them.")
    table = pandas.DataFrame(search.tune(finalists))
    return table.sort_values(["dev_accuracy", "dev_loss"], ascending=[False, True], ignore_index=True)


class _Search:
    """The data, the model and the cached features of one prompt search."""

    def __init__(
        self, options: Options, settings: Searching, data: TrainingData, train: LabelledRows, dev: LabelledRows
    ) -> None:
        self.options, self.settings, self.data, self.train, self.dev = options, settings, data, train, dev
        self.template = prompting.given_template(options)
        default = compose("cloze").framing.template(self.template, data.fields)
        if default.masks != 1:
            raise JaxpromptError(f"A search needs a template with one {{mask}}, and {default.text!r} has more.")
        self.start = fill_soft(default.text)
        plain_template = f"{self._slots()}: {{mask}}"
        plain = replace(options, method=None, words=None, template=plain_template, train_layers=None)
        self.model = planning.new_model(plain, data.fields, data.classes, None, labelled=True)
        check_training_rows(options.verbose, self.model, train.rows)
        self.words = tuple(data.words.values()) if data.words else None
        if compose(options.method).filling(SOFT_SLOT):
            self.start = default.text
        self.given = [PromptCandidate(self.start, self.words)] if self.words and self.template else []
        # Build one model now, so that an unusable method or label word is reported before any work is done.
        common = islice(self.model.tokenizer.whole_words.values(), len(data.classes))
        self._model(
            PromptCandidate(
                self.start if self.template else plain_template, self.words or tuple((word,) for word in common)
            )
        )
        rows = max(_ROWS_SCREENED, 2 * len(data.classes))
        self.screen = PromptScreener(self.model, _even_sample(train, rows), _even_sample(dev, rows))

    def propose(self, find: set[str]) -> list[PromptCandidate]:
        """Return the candidate prompts. `find` names the parts of a prompt to search for.

        The search finds label words for the starting templates, templates for the best words, words for the best of
        those templates, and finally trigger words.
        """
        if "templates" in find:
            require_writer(self._writer(), self.data.fields)
        generic = [] if self.template else [view.text for view in generic_views(self.data.fields)]
        starts = self._read([self.start, *generic])
        if not starts:
            raise JaxpromptError("This model takes none of the generic templates. Give one, with {mask} last.")
        names = tuple((str(label),) for label in self.data.classes)
        spelled = [self.words or names] if self.words or all(name.isalpha() for (name,) in names) else []
        found = [PromptCandidate(template, words) for template in starts for words in spelled]
        if "words" in find:
            found += self._reworded(starts)
        if "templates" in find:
            words = self.words or self.best(found, 1)[0].words
            written = [PromptCandidate(template, words) for template in self._read(self._written(words))]
            found += written
            if "words" in find:
                found += self._reworded([template for template, _ in self.best(written, _TEMPLATES_REWORDED)])
        if "triggers" in find:
            words = self.words or self.best(found, 1)[0].words
            triggered = [PromptCandidate(template, words) for template in self._read(self._triggered(words))]
            found = triggered if find == {"triggers"} and triggered else found + triggered
        return list(dict.fromkeys(found))

    def best(self, candidates: Sequence[PromptCandidate], count: int) -> list[PromptCandidate]:
        """Return the best `count` usable candidates.

        A template's third and later sets of words rank behind all other candidates, to keep the templates varied.
        """
        ranked, seen = sorted(candidates, key=lambda prompt: self.screen.promise(*prompt), reverse=True), Counter[str]()

        def waits(candidate: PromptCandidate) -> bool:
            seen[candidate.template] += 1
            return seen[candidate.template] > _FINALISTS_A_TEMPLATE

        kept: list[PromptCandidate] = []
        for candidate in sorted(ranked, key=waits):
            with suppress(JaxpromptError):  # the tokenizer may not be able to spell the class names, or tell them apart
                if len(kept) < count and self._model(candidate):
                    kept.append(candidate)
        if candidates and not kept:
            self._model(ranked[0])  # raises the error that was suppressed above
        return kept

    def tune(self, finalists: Sequence[PromptCandidate]) -> list[dict[str, Any]]:
        """Tune a model with each finalist, and return a row of results for each."""
        recipe = planning.ready_to_train(self.options, self.model, len(self.train.rows))
        jobs, lines = [TrainingJob(self._model(finalist), self.train, recipe, self.dev) for finalist in finalists], {}
        with progress_bar(self.options.verbose, "Tuning", len(jobs), "prompt") as bar:
            for at, model in training.fit_many(jobs, Runtime(replace(self.options, verbose=False))):
                history, (template, words) = model.history, finalists[at]
                accuracy, loss = history.dev_score, history.dev_loss
                if loss is None:
                    accuracy, loss = accuracy_and_loss(model.logits(self.dev.rows), self.dev.labels)
                model.set_state({}, None)
                by_label = dict(zip(self.data.classes, map(list, words), strict=True))
                lines[at] = {
                    "dev_accuracy": accuracy,
                    "dev_loss": loss,
                    "given": finalists[at] in self.given,
                    "template": template,
                    "words": by_label,
                    "arguments": as_arguments(
                        {"model": self.model.source.name, "template": template, "words": by_label}
                    ),
                }
                bar.update()
        return [lines[at] for at in sorted(lines)]

    def _model(self, candidate: PromptCandidate, method: Any = None) -> PromptModel:
        words = dict(zip(self.data.classes, candidate.words, strict=True))
        options = replace(self.options, template=candidate.template, method=method or self.options.method)
        data, first = self.data, self.model
        return first.for_task(
            planning.new_task(options, data.fields, data.classes, words, True, first.tokenizer, first.task.max_length)
        )

    def _read(self, templates: Sequence[str]) -> list[str]:
        """Compute the features of the templates that the model accepts, and return those templates."""
        usable = []
        for text in templates:
            with suppress(JaxpromptError):
                self.screen.model_for(text)
                usable.append(text)
        total = len(usable) * (len(self.screen.train.rows) + len(self.screen.dev.rows))
        with progress_bar(self.options.verbose, "Screening", total, "prompt") as bar:
            self.screen.read(usable, bar.update)
        return usable

    def _reworded(self, templates: Sequence[str]) -> list[PromptCandidate]:
        near, keep = self.words if self.settings.near else None, self.settings.candidates
        return [
            PromptCandidate(text, words) for text in templates for words in self.screen.find_words(text, keep, near)
        ]

    def _written(self, words: ClassWords) -> list[str]:
        say(self.options.verbose, f"Writing templates with {self.settings.writer}.")
        rows = _even_sample(self.train, _ROWS_FOR_T5)
        return write_templates(
            self._writer(), rows.rows, [words[label][0] for label in rows.labels], self.settings.candidates
        )

    def _writer(self) -> PromptModel:
        options = replace(self.options, model=self.settings.writer, template="{text} {mask}")
        options = replace(options, method=None, views=None, max_length=None, train_layers=None)
        return planning.new_model(options, ("text",), self.data.classes, None, True)

    def _triggered(self, words: ClassWords) -> list[str]:
        text = self.template.text if self.template else f"{self._slots()} {{mask}}."
        if not parse_template(text).soft:
            text = with_soft_before_mask(text, self.settings.triggers)
        steps = find_triggers(
            self._model(PromptCandidate(text, words), "soft-prompt"),
            _even_sample(self.train, _ROWS_FOR_TRIGGERS),
            self.settings.iterations,
        )
        found = []
        with progress_bar(self.options.verbose, "Triggers", self.settings.iterations, "iteration") as bar:
            for template in steps:
                found.append(template)
                bar.update()
        return list(filter(None, found))

    def _slots(self) -> str:
        return " ".join(f"{{{field}}}" for field in self.data.fields)


def _checked(options: Options, settings: Searching, data: TrainingData) -> set[str]:
    """Check the options and the data, and return the parts of a prompt to search for."""
    check_trainable(options)
    for name, most in (("candidates", 256), ("finalists", 1000), ("triggers", 100), ("iterations", 10_000)):
        check_count(name, getattr(settings, name), 1, most)
    method = compose(options.method)
    if options.endpoint or options.probabilities or not method.framing.uses_mask:
        raise JaxpromptError("A search needs a local model, and a method that uses a {mask}.")
    if is_ensemble(options) or method.algorithm:
        raise JaxpromptError(
            "A search starts from one template at most, and tunes each prompt alone. "
            "Leave out the other templates, and any strategy such as 'ensemble' or 'pet'."
        )
    find = set[str](settings.find)
    for kind in find - set(_KINDS):
        raise JaxpromptError(f"A search cannot find {kind!r}. {suggest(kind, _KINDS)}")
    if settings.near and not (data.words and "words" in find):
        raise JaxpromptError(
            "near looks for label words close to the given ones. Give words, and ask it to find words."
        )
    assert data.train is not None
    if np.bincount(data.train.labels, minlength=len(data.classes)).min() < (1 if data.dev else 2):
        raise JaxpromptError("A search needs a training row of every class, and two if there is no dev set.")
    if not find and (data.words or options.template is None):
        find = {"templates"}
    return find if data.words else find | {"words"}


def _halves(data: LabelledRows, seed: int) -> tuple[LabelledRows, LabelledRows]:
    """Split the rows into two random halves, stratified by class."""
    random = np.random.default_rng([seed, 11])
    by_class = [random.permutation(np.flatnonzero(data.labels == label)) for label in np.unique(data.labels)]
    first, second = (data.only(np.sort(np.concatenate([indices[half::2] for indices in by_class]))) for half in (0, 1))
    return first, second


def _even_sample(data: LabelledRows, size: int) -> LabelledRows:
    return data.only(np.sort(even_order(new_memory(data), 0)[:size]))
