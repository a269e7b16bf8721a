"""Building and training text generators and answer scorers, and generating text with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.schema.targets import TARGET
from jaxprompt.engine.decoding import Decoding
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.method import Method
from jaxprompt.options import GeneratorOptions, Options, Writing, check_writing
from jaxprompt.predictors.answer_scorer import AnswerScorer
from jaxprompt.predictors.coverage import Coverage
from jaxprompt.predictors.task import Task
from jaxprompt.predictors.text_generator import Pairs, TextGenerator
from jaxprompt.progress import progress_bar, say, summary
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies import planning, prompting, training
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob

_MOST_TOKENS = 64
_RATE = 3e-4


def new_generator(options: Options) -> TextGenerator:
    """Return an untrained text generator for the options."""
    for name in ("words", "views", "endpoint", "probabilities"):
        if getattr(options, name):
            raise JaxpromptError(f"A generator does not take {name}.")
    method = compose(options.method)
    for part in method.parts:
        if not part.writes:
            raise JaxpromptError(f"A generator has no method {part.name!r}. Use 'prefix', 'soft-prompt' or 'genpet'.")
    templates = [
        prompting.given_template(member) or parse_template("{text}") for member in prompting.member_options(options)
    ]
    if any(TARGET in template.fields for template in templates):
        raise JaxpromptError(
            "A template cannot have a field {target}. The target is written after the template, or at {mask}."
        )
    source, max_length = planning.find_backbone(options)
    task = Task(method.only_components(), templates[0], (), None, max_length, int(options.seed))
    (generator := TextGenerator(source, task, templates)).place(options)
    return generator


def new_answer_scorer[Made: AnswerScorer](
    kind: type[Made],
    settings: type[Method],
    options: Options,
    fields: Sequence[str],
    classes: Sequence[Label],
    names: Iterable[str],
) -> Made:
    """Return an untrained answer scorer of the class `kind`, whose method must be an instance of `settings`.

    `names` has the default answer text for each class, which `options.words` can override.
    """
    method = compose(options.method)
    if (procedure := method.find(settings)) is None:
        raise JaxpromptError(f"This kind of model has one method, {settings.name!r}.")
    for name in ("views", "endpoint", "probabilities"):
        procedure.require(not getattr(options, name), f"the option {name} is not used. Leave it out")
    procedure.require(
        isinstance(options.words or {}, Mapping), "words must be a dictionary from classes to their names"
    )
    given, class_keys = {}, set(map(label_key, classes))
    for label, value in cast(Mapping, options.words or {}).items():
        procedure.require(label_key(label) in class_keys, f"words has {label!r}, which is none of {listing(classes)}")
        first = value if isinstance(value, str) or not isinstance(value, Sequence) else next(iter(value), None)
        procedure.require(
            isinstance(first, str) and bool(first.strip()), f"the class {label!r} needs a name, not {value!r}"
        )
        given[label_key(label)] = str(first).strip()
    words = [given.get(label_key(label), name) for label, name in zip(classes, names, strict=True)]
    for at, word in enumerate(words):
        procedure.require(word not in words[:at], f"two classes are called {word!r}. Give each a name in words")
    source, max_length = planning.find_backbone(options)
    template = parse_template(" ".join(f"{{{field}}}" for field in fields))
    task = Task(method, template, tuple(classes), tuple((word,) for word in words), max_length, int(options.seed))
    (answerer := kind(source, task)).place(options)
    return answerer


@contextmanager
def writing(
    generator: TextGenerator, options: GeneratorOptions, total: int
) -> Iterator[Callable[[Sequence[Row]], list[str]]]:
    """Yield a function that generates a text for each row, with a progress bar for `total` rows.

    On exit, report how many texts were cut off by the length limit.
    """
    decoding, cut, coverage = decoding_of(options), 0, Coverage(generator)
    rescoring = options.combine == "rescore" and len(generator.template_encoders) > 1

    def write(rows: Sequence[Row]) -> list[str]:
        nonlocal cut
        coverage.add(rows)
        if rescoring:
            found = generator.candidates(rows, decoding, options.stop, options.seed, bar.update)
            texts = [max(scores, key=scores.__getitem__) for scores in found]
        else:
            texts = generator.write(rows, decoding, options.stop, options.seed, progress=bar.update)
        cut += sum(not whole for _, whole in texts)
        return [text for text, _ in texts]

    with progress_bar(
        options.verbose, "Writing", total * (len(generator.template_encoders) if rescoring else 1), "text"
    ) as bar:
        yield write
    coverage.report(options.verbose)
    say(
        options.verbose and cut > 0,
        f"{cut:,} of {total:,} texts were cut off at max_new_tokens={decoding.most_tokens}.",
    )


def tune(generator: TextGenerator, runtime: Runtime, data: Pairs, dev: Pairs | None) -> None:
    """Train the generator to write the targets of `data`."""
    options = runtime.options
    recipe = planning.ready_to_train(options, generator, len(data.rows))
    if options.learning_rate is None and options.recipe == "short" and generator.tokenizer.fills_spans:
        recipe = replace(recipe, learning_rate=_RATE)
    if recipe.train_layers == 0 and not any(part.needs_weights and part.writes for part in generator.task.method):
        raise JaxpromptError("With train_layers=0 there is nothing to train. Add the method 'prefix' or 'soft-prompt'.")
    rows = LabelledRows(data.rows, np.zeros(len(data.rows), int))
    training.fit_one(TrainingJob(generator, rows, recipe, objective=generator.objective(data, dev)), runtime)
    say(options.verbose, summary(generator.history))


def decoding_of(options: Writing) -> Decoding:
    """Check the generation options, and return them as the engine's decoding settings."""
    check_writing(options)
    return Decoding(
        int(options.max_new_tokens or _MOST_TOKENS),
        int(options.beams or 1),
        float(options.temperature or 0),
        int(options.top_k or 0),
        float(options.top_p or 1),
        no_repeat=int(options.no_repeat or 0),
    )
