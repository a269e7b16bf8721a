"""LOTClass (Meng et al. 2020), which trains a classifier from only the class names and some unlabelled texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from jaxprompt import functional as F
from jaxprompt.engine import prediction
from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Progress
from jaxprompt.engine.training.objective import Labelled, Objective, Stage, Term, soft_target_loss
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.errors import listing
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.prompt_bias import is_imbalanced, offsets_for_shares, predicted_shares, sample_of
from jaxprompt.models import Params
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.strategies import planning, training
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData

_SUBSTITUTES = 50
_VOCABULARY = 100
_STEPS_PER_ROUND = 50


@dataclass(frozen=True)
class LotClass(Strategy):
    """Train a classifier with no prompt from the names of the classes and some unlabelled texts."""

    name = "lotclass"
    stands_alone = needs_unlabelled = True
    needs_labels = False

    matches: int = 20
    """A word indicates a class if more than this many of its top 50 replacements are in the class's vocabulary."""
    least: int = 10
    """Each class needs more than this many texts that contain a word that indicates it, or its name."""
    most: int = 500
    """The maximum number of occurrences of indicative words to take from each class."""
    epochs: float = 1.0
    """The number of epochs of self-training. With 0, self-training is skipped."""
    rate_factor: float = 0.05
    """The learning rate of self-training, as a fraction of the first stage's learning rate."""

    def fit(self, data: TrainingData, runtime: Runtime) -> PromptModel:
        self.require(data.train is None, "labelled rows are not used. Give only unlabelled texts and words")
        options, pool = runtime.options, data.unlabelled
        assert data.words is not None
        reader = planning.new_model(
            replace(options, method="cloze", template=None), ("text",), data.classes, None, True
        )
        self.require(reader.source.config.kind == "masked", "the model must be a masked language model")
        prompted = planning.new_model(
            replace(options, method="cloze"), data.fields, data.classes, data.words, False, reader
        )
        prompted.backbone = reader.backbone
        sample = sample_of(pool, options.seed)
        imbalanced = is_imbalanced(prompted, sample, zero_shot := prompted.logits(sample))
        options = replace(options, method="finetune", words=None)
        model = planning.new_model(options, data.fields, data.classes, None, True, reader)
        check_training_rows(options.verbose, model, pool)
        examples = model.examples(pool)
        with progress_bar(options.verbose, "Reading", len(pool), "text") as bar:
            masked, vocabularies = self.telling_words(reader, examples, list(data.words.values()), bar.update)
        del reader, prompted
        for label, words in zip(data.classes, vocabularies, strict=True):
            say(options.verbose, f"{label!r}: {listing(words, 8)}")

        recipe, model.options = planning.ready_to_train(options, model, len(masked.examples)), options
        job = TrainingJob(
            model, LabelledRows([], masked.labels), recipe, objective=(Objective.classifying(masked), None)
        )
        training.fit_one(job, runtime)
        with progress_bar(options.verbose, "Self-training", round(self.epochs * len(pool)), "text") as bar:
            self.self_train(model, examples, recipe, runtime.with_options(verbose=False), bar.update)
        if imbalanced:  # both stages treat the classes as equally common
            offsets = offsets_for_shares(model.logits(sample), predicted_shares(zero_shot))
            model.set_state(model.trained_params | {CLASS_BIASES: model.trained_params[CLASS_BIASES] + offsets}, None)
        return model

    def telling_words(
        self, model: PromptModel, examples: Sequence[Example], words: Sequence[Sequence[str]], progress: Progress
    ) -> tuple[Labelled, list[list[str]]]:
        """Return the examples for masked category prediction, and each class's category vocabulary.

        Every class gets the same number of examples. In about half of them, the word that indicates the class is
        masked.
        """
        tokenizer, classes = model.tokenizer, model.task.classes
        names, seen = (
            [_name_tokens(tokenizer, class_words) for class_words in words],
            {token for (encoded,) in examples for token in encoded.ids},
        )
        for label, name_ids in zip(classes, names, strict=True):
            rule = f"no text has a word of the class {label!r} that is one token. Give it a commoner word"
            self.require(not seen.isdisjoint(name_ids), rule)
        texts, positions, tokens, substitutes = _substitutes(model, examples, progress)
        vocabularies = _vocabularies(tokenizer, names, [substitutes[np.isin(tokens, name_ids)] for name_ids in names])
        random, pointing = np.random.default_rng([model.task.seed, 14]), []
        for label, name_ids, vocabulary in zip(classes, names, vocabularies, strict=True):
            found = np.flatnonzero(
                (np.isin(substitutes, vocabulary).sum(axis=1) > self.matches) | np.isin(tokens, name_ids)
            )
            count = len(set(texts[found].tolist()))
            self.require(
                count > self.least,
                f"only {count} texts have a word for the class {label!r}, and it needs more than "
                f"{self.least}. Add texts, or give it more common words",
            )
            pointing.append(random.permutation(found)[: self.most])
        each, taught = sum(map(len, pointing)) // len(classes), []
        for at in np.concatenate([np.resize(indices, each) for indices in pointing]).tolist():
            (prompt,), position = examples[texts[at]], int(positions[at])
            ids = [*prompt.ids[:position], tokenizer.mask, *prompt.ids[position + 1 :]]
            # Prediction reads the first token of an unmasked text, which masked examples alone would train poorly.
            taught.append((prompt._replace(ids=ids, output_positions=[position]) if random.random() < 0.5 else prompt,))
        spelled = [[tokenizer.token_texts[token].strip() for token in vocabulary] for vocabulary in vocabularies]
        return Labelled(taught, np.repeat(np.arange(len(classes)), each)), spelled

    def self_train(
        self, model: PromptModel, examples: Sequence[Example], recipe: Recipe, runtime: Runtime, progress: Progress
    ) -> None:
        """Train in short rounds, each on the model's own sharpened predictions for the texts of that round."""
        random, size = np.random.default_rng([model.task.seed, 15]), _STEPS_PER_ROUND * recipe.rows_per_step
        wanted, history = round(self.epochs * len(examples)), model.history
        order = np.resize(random.permutation(len(examples)), wanted)
        rate = self.rate_factor * recipe.learning_rate
        for indices in np.array_split(order, -(-wanted // size)) if wanted else ():
            texts, steps = [examples[at] for at in indices.tolist()], -(-len(indices) // recipe.rows_per_step)
            targets = np.asarray(F.sharpened_targets(model.probabilities(model.run(texts, Network.logits))))
            stage = Stage((Term(soft_target_loss, Labelled(texts, targets).visit, "self-training"),))
            if recipe.optimizer.is_custom:  # a custom optimizer sets its own rate, which only this factor can lower
                stage = stage._replace(rate_factor=self.rate_factor)
            objective = Objective(texts, (stage,), dict.fromkeys((CLASS_VECTORS, CLASS_BIASES), rate))
            short = replace(recipe, steps=steps, check_every=steps, learning_rate=rate, flat_loss=0.0)
            job = TrainingJob(model, LabelledRows([], targets), short, objective=(objective, None), continues=True)
            history.extend(training.fit_one(job, runtime).history)
            progress(len(texts))
        model.history = history


def _substitutes(model: PromptModel, examples: Sequence[Example], progress: Progress) -> tuple[np.ndarray, ...]:
    """Return four arrays with an entry for each token of each text, except special tokens.

    They hold the text's index, the token's position, its id, and the ids of the model's likeliest replacements for it.
    """
    found = []
    for batch, likeliest in prediction.run(model.network, model.prediction_params(), examples, _likeliest):
        tokens = batch.tokens
        real = (np.asarray(tokens.sequences) > 0) & ~np.isin(tokens.ids, list(model.tokenizer.spelled))
        found.append((tokens.sequences[real] - 1, tokens.positions[real], tokens.ids[real], likeliest[real]))
        progress(int((np.asarray(batch.indices) >= 0).sum()))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _likeliest(network: Network, params: Params, batch: Batch) -> Array:
    def of_row(states: Array) -> Array:
        logits = network.transformer(params).word_logits(states[None], None, network.precision)[0]
        return jax.lax.top_k(logits, _SUBSTITUTES)[1]

    return jax.lax.map(of_row, network.placement.everywhere(network.states(params, batch)))


def _name_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> list[int]:
    """Return the ids of the spellings of `names` that are a single token.

    A spelling with no leading space must be capitalised, because otherwise it could be the end of another word.
    """
    spellings = [form for name in names for form in (f" {name}", f" {name.lower()}", f" {name.title()}", name.title())]
    return list(dict.fromkeys(ids[0] for ids in tokenizer.encode(spellings) if len(ids) == 1))


def _vocabularies(tokenizer: Tokenizer, names: list[list[int]], substitutes: list[np.ndarray]) -> list[list[int]]:
    """Return each class's category vocabulary, which is the most frequent replacements for its name.

    Stop words, tokens that are not words and tokens that several classes share are left out, unless they are the name.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    def telling(token: int) -> bool:
        word = tokenizer.token_texts[token].strip().lower() if token < len(tokenizer.token_texts) else ""
        return owners[token] == 1 and word.isalpha() and len(word) > 1 and word not in ENGLISH_STOP_WORDS

    common = [[token for token, _ in Counter(ids.ravel().tolist()).most_common(_VOCABULARY)] for ids in substitutes]
    owners = Counter(token for frequent in common for token in frequent)
    return [
        [token for token in frequent if token in name or telling(token)]
        for frequent, name in zip(common, names, strict=True)
    ]
