"""A pretrained model on this machine, with a prompt and components. `strategies.training` trains it."""

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt.engine import hardware
from jaxprompt.engine.compilation import release_memory
from jaxprompt.engine.network import WORD_IDS, Head, Network
from jaxprompt.engine.placement import Placement, to_host
from jaxprompt.engine.prediction import Output, Progress, for_prediction, no_progress, predict
from jaxprompt.engine.shared_prefix import SharedPrefix
from jaxprompt.engine.training.objective import Visit
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.engine.training.trained_params import with_trained_params
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.heads import WORD_WEIGHTS, VectorHead, WordHead
from jaxprompt.methods.core.memory import STORE_LABELS
from jaxprompt.methods.core.protocols import Chosen, ClassWords
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.models import Backbone, Params, Source, read_backbone
from jaxprompt.models.config import ModelInputs
from jaxprompt.models.sentence_modules import SentenceModules
from jaxprompt.models.transformer import BACKBONE_GROUPS
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor, PureFunction
from jaxprompt.predictors.inspection import inspect_rows
from jaxprompt.predictors.placing import choose_placement, choose_precision
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Answered, Example, Passes, Row, TemplateEncoder
from jaxprompt.prompts.generative import new_template_encoder
from jaxprompt.prompts.packing import Batch, as_batch, one_example_a_row
from jaxprompt.prompts.template import Template, fill_soft, parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import Verbalizer, build_verbalizer

type Rewrite = Callable[[Network, Params, Sequence[Example]], tuple[Network, Params, Sequence[Example]]]
"""A function that replaces a prediction's network, parameters and examples with cheaper ones of the same result."""


class PromptModel(Predictor):
    """A predictor made of a local backbone, a prompt and components.

    The constructor checks the prompt against the tokenizer. The weights are loaded when they are first needed.
    """

    name = "prompt-model"

    def __init__(self, source: Source, task: Task, tokenizer: Tokenizer | None = None) -> None:
        release_memory()
        super().__init__(task)
        self.source, self.tokenizer = source, tokenizer or Tokenizer(source)
        self.rewrite: Rewrite | None = None
        self.lead: PromptModel | None = None
        """The ensemble member whose weights this model shares, if there is one."""
        self.support: Sequence[Row] = ()
        """Unlabelled texts that the components' `prepare` hooks get in place of the training rows."""
        self.sentence_modules: SentenceModules | None = None
        """The pooling and projection of a sentence encoder. With None, the last hidden states are averaged."""
        self._read: list[Backbone] = []

        method, template = task.method, task.template
        for part in method:
            if part.needs_masked_model and source.config.kind != "masked":
                raise JaxpromptError(
                    f"The method {part.name!r} needs a masked language model, and {source.name} is generative. "
                    "Use 'cloze', 'in-context', 'soft-prompt' or 'prefix'."
                )
        self.head: Head = VectorHead()
        self.passes: Passes = [[1] * template.masks]
        self.verbalizer: Verbalizer | None = None
        if task.words is not None:
            members = [
                dict(zip(task.classes, words, strict=True)) for words in task.shared_words or [task.words] if words
            ]
            features = any(part.reads_features for part in method)
            first_tokens = any(part.first_tokens for part in method)
            self.verbalizer = build_verbalizer(
                members, self.tokenizer, template.masks, features, first_tokens, template.masks_are_adjacent
            )
            if any(part.soft_verbalizer for part in method):
                self.head = VectorHead(uses_mlm=True)
            else:
                custom_head = next(filter(None, (part.head for part in method)), None)
                self.head, self.passes = (
                    custom_head or WordHead(self.verbalizer.needs_vocabulary),
                    self.verbalizer.passes,
                )
        member, classes = task.member if task.shared_words else 0, len(task.classes)
        self.answers = self.verbalizer.answers[member * classes :][:classes] if self.verbalizer else []

        if template.soft and not method.filling(SOFT_SLOT):
            raise JaxpromptError("{soft} needs a method that trains it: 'soft-prompt', 'p-tuning' or 'warp'.")
        for part in method:
            template = part.soften(template, self.tokenizer)
        branches = self.verbalizer.branches if self.verbalizer else ()
        tail = [token for part in method for token in part.tail(self.answers)]
        self.template_encoder = new_template_encoder(
            template, self.tokenizer, task.max_length, tail, self.preamble, branches
        )
        self.template_encoder.member = member
        self.template_encoder.room(max(map(sum, self.passes)))

    @cached_property
    def backbone(self) -> Backbone:
        """The pretrained config and weights, which are loaded on first use."""
        if not self._read:
            self._read.append(read_backbone(self.source, self.task.method.framing.uses_mask, self.placement.put_array))
        return self._read[0]

    @property
    def network(self) -> Network:
        """The static description of the forward pass: config, head, precision, components and devices."""
        config = replace(self.source.config, mlm_head=self.task.method.framing.uses_mask)
        plugins, members = self.task.method.components, len(self.task.shared_words) or 1
        # int8 applies only to products with quantised weights. The others use the fastest precision.
        precision = hardware.fastest_precision() if self.precision == "int8" else self.precision
        return Network(config, self.head, precision, plugins, self.placement, members=members)

    @property
    def label_tokens(self) -> int:
        """The number of distinct tokens in the label words, or 0 if the head does not score words."""
        return len(self.verbalizer.word_ids) if self.verbalizer and isinstance(self.head, WordHead) else 0

    @property
    def model_name(self) -> str:
        return self.source.name

    def describe(self) -> dict[str, Any]:
        return {
            "backbone": {"name": self.source.name, "revision": self.source.revision, "fingerprint": self.fingerprint()}
        }

    @classmethod
    def restore(cls, saved: SavedModel) -> Predictor:
        return saved.on_backbone(lambda source: cls(source, saved.task))

    def fingerprint(self) -> str:
        """Return a digest of the backbone's config, and of samples of its vocabulary and of every weight."""
        config = self.backbone.config
        vocabulary = self.tokenizer.spell(range(0, config.vocabulary, 7))
        settings = [config.heads, config.epsilon, config.activation, config.position_offset]
        digest = hashlib.sha256(json.dumps([settings, vocabulary]).encode())
        for _, array in sorted(self.backbone.params.items()):
            digest.update(to_host(array).ravel()[:: array.size // 1021 + 1].tobytes())
        return digest.hexdigest()

    def place(self, options: Options, layers: Layers = 0) -> None:
        self.precision, stages = choose_precision(options), 2 if self.task.method.filling("second loss") else 1
        self.placement = choose_placement(options, self.network, stages, layers)

    def as_function(self) -> PureFunction:
        self._require_pure()
        network, every = replace(self.network, placement=Placement()), self.params()
        fixed = {name: every.pop(name) for name in (WORD_IDS, WORD_WEIGHTS, STORE_LABELS) if name in every}
        fixed |= {name: every.pop(name) for name, array in list(every.items()) if array.dtype.kind != "f"}
        if self.memory:
            fixed |= {name: every.pop(name)[: len(self.memory.rows)] for name in self.memory.arrays}

        def apply(params: Params, inputs: ModelInputs, dropout_key: Array | None = None) -> Array:
            return network.adjusted_logits(params | fixed, as_batch(inputs), dropout_key)

        return apply, every

    def encode(self, rows: Sequence[Row]) -> ModelInputs:
        self._require_pure()
        return one_example_a_row(self.examples(rows))

    def _require_pure(self) -> None:
        for part in self.task.method:
            rule = "part of each prediction is computed outside the model, so the model cannot be a pure function"
            part.require(type(part).correct is Component.correct and part.draws(dev=False) == 1, rule)

    def with_params(self, params: Params) -> Self:
        model, original = self.for_task(self.task), self.backbone.params
        model.backbone = self.backbone
        kept = {
            name: array for name, array in self.trained_params.items() if name.partition(".")[0] not in BACKBONE_GROUPS
        }
        changed = {name: array for name, array in params.items() if not np.array_equal(array, original.get(name, ()))}
        model.set_state(kept | changed, self.memory)
        if self.memory:
            model.set_state(model.trained_params, replace(self.memory, arrays=model.arrays_for(self.memory.rows)))
        return model

    def untrained_copy(self, seed: int, views: tuple[Template, ...]) -> Self:
        """Return an untrained copy with this seed and these views.

        The copy shares the tokenizer, the stored examples and, if it is already loaded, the backbone.
        """
        other = copy(self)
        other.task, other._read = replace(self.task, seed=seed, views=views), []
        other.set_state({}, self.memory)
        return other

    def for_task(self, task: Task) -> Self:
        """Return an untrained model for `task`. The two share the tokenizer, and load the backbone only once."""
        return self._sharing(type(self)(self.source, task, self.tokenizer))

    def plain(self, words: ClassWords | None = None) -> "PromptModel":
        """Return the untrained model with the same prompt, but no added components and no trained tokens.

        `words` replaces the label words, if it is given.
        """
        template, words = parse_template(fill_soft(self.task.template.text)), words or self.task.words
        plain = self.for_task(replace(self.task, method=compose(None), template=template, words=words))
        plain.backbone = self.backbone
        return plain

    def _sharing(self, other: Self) -> Self:
        other.precision, other.placement, other._read = self.precision, self.placement, self._read
        return other

    def params(self) -> Params:
        """Return every array of the model on its devices, with the weights in float32 and the trained ones applied."""
        fixed = self.memory.params() if self.memory else {}
        if self.verbalizer and isinstance(self.head, WordHead):
            fixed |= {WORD_IDS: self.verbalizer.word_ids, WORD_WEIGHTS: self.verbalizer.weights}
        put = self.placement.put
        return put(with_trained_params(put(self.backbone.params), put(self.trained_params)) | fixed)

    def encoder_for(self, view: Template) -> TemplateEncoder:
        """Return a template encoder for `view`, which is another template with the same fields.

        Of the main template's trained tokens, it keeps only those that open the prompt.
        """
        leading = [piece for piece in self.template_encoder.template.soft if piece.leads]
        return TemplateEncoder(
            replace(view, pieces=(*leading, *view.pieces)),
            self.tokenizer,
            self.task.max_length,
            self.template_encoder.tail,
            self.preamble,
        )

    def visit_randoms(self, visits: Sequence[Visit], stream: int = 0) -> list[Generator]:
        """Return a random generator for each visit, which is one use of an example in training.

        The seeds depend on the example and the step, but not on the batch. Each `stream` gives independent numbers.
        """
        return [np.random.default_rng([self.task.seed, 0, stream, *visit]) for visit in visits]

    def examples(self, rows: Sequence[Row], draws: int = 1) -> list[Example]:
        """Return the tokenised prompts of `rows` with their demonstrations: all rows for each draw in turn."""
        return self.template_encoder.examples(
            list(rows) * draws, self.passes, self.present(self.choose(rows, draws=draws))
        )

    def prediction_params(self) -> Params:
        """Return the parameters converted to the precision for prediction. The result is cached."""
        if self.cache.get("made for") != (purpose := (self.network, self.precision)):
            self.cache.clear()
            params = self.lead.prediction_params() if self.lead else for_prediction(self.params(), self.precision)
            self.cache |= {"params": params, "prefix": SharedPrefix(), "made for": purpose}
        return self.cache["params"]

    def run(self, examples: Sequence[Example], output: Output, progress: Progress = no_progress) -> np.ndarray:
        """Run the model over `examples` in batches, and return `output(network, params, batch)` for each example."""
        network, params = self.network, self.prediction_params()
        if self.rewrite:
            network, params, examples = self.rewrite(network, params, examples)
        shares = network.config.kind == "causal" and not network.cached
        return (self.cache["prefix"].predict if shares else predict)(network, params, examples, output, progress)

    def score(
        self, rows: Sequence[Row], chosen: Chosen, progress: Progress, whole_vocabulary: bool = False
    ) -> np.ndarray:
        examples = self.template_encoder.examples(rows, self.passes, self.present(chosen))
        normalise = whole_vocabulary and isinstance(self.head, WordHead)
        return self.run(examples, _word_log_probs if normalise else Network.adjusted_logits, progress)

    def input_log_probs(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the log-probability of each row's text within the template.

        A masked model predicts all of the text's tokens at once.
        """
        every = range(self.task.max_length)
        examples = [
            (self.template_encoder.hiding(fields, every),) for fields, _ in self.template_encoder.fit(rows, self.passes)
        ]
        return self.run(examples, Network.text_log_probs)[:, 0]

    def fitting_ranks(self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]]) -> Iterable[Container[int]]:
        return (kept for _, kept in self.template_encoder.fit_before(rows, self.passes, shown))

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        return self.template_encoder.truncates(rows, self.passes)

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        return inspect_rows(self, rows, top_words)

    def arrays_for(self, rows: Sequence[Row]) -> Params:
        """Return the arrays that the components store with these rows, each with one entry for each row."""
        return {name: array for part in self.task.method for name, array in part.remember(self, rows).items()}


def local_models(predictor: Predictor) -> list[PromptModel]:
    """Return those members of `predictor` whose weights are on this machine. A single model is its own only member."""
    return [member for member in predictor.members if isinstance(member, PromptModel)]


def _word_log_probs(network: Network, params: Params, batch: Batch) -> Array:
    """Return class scores made from the label words' log-probabilities over the whole vocabulary."""
    return replace(network, head=WordHead(needs_vocabulary=True)).logits(params, batch)
