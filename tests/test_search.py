import json
import shlex
from itertools import permutations

import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, TINY, WORDS
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.methods import Ordered
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.ordering import logits_in_order
from jaxprompt.methods.pero import crossover, next_generation
from jaxprompt.metrics.scores import accuracy_and_loss
from jaxprompt.prompts.template import fill_soft, with_soft_before_mask
from jaxprompt.strategies.search import words as word_search
from jaxprompt.strategies.search.triggers import find_triggers

DATA = LabelledRows([{"text": text} for text in TEXTS], np.arange(8) % 2)


def make(model, **options):
    return PromptClassifier(**QUICK | {"model": model, "template": TEMPLATE, "words": WORDS} | options)


def test_label_words_are_shortlisted_by_mean_logit_and_ranked_by_accuracy():
    logits, labels = np.array([[3, 1, 0, 2], [1, 0, 1.5, 2.5], [0, 2, 3, 1], [1, 0.5, 1.5, 0]]), np.array([0, 0, 1, 1])
    lists = word_search.shortlists(logits, labels, 2)
    assert lists.tolist() == [[3, 0], [2, 1]]
    found = word_search.best_assignments(logits, labels, lists, 4)
    assert {words: accuracy_and_loss(logits[:, words], labels)[0] for words in found} == {
        (3, 2): 1,
        (3, 1): 1,
        (0, 2): 0.75,
        (0, 1): 0.75,
    }
    assert set(found[:2]) == {(3, 2), (3, 1)}


def test_the_beam_over_classes_agrees_with_trying_every_assignment():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(12, 5)), np.arange(12) % 3

    def rank(words):
        accuracy, loss = accuracy_and_loss(logits[:, words], labels)
        return -accuracy, loss

    found = word_search.best_assignments(logits, labels, np.tile(np.arange(5), (3, 1)), 5)
    assert found == sorted(permutations(range(5), 3), key=rank)[:5]


def test_a_search_prints_what_fit_takes(run, shallow, train_csv, tmp_path):
    common = ["--model", shallow, "--steps", 10, "--learning-rate", 3e-3]
    status, out, _ = run(
        "search", train_csv, "--dev", train_csv, "--find", "words", "--finalists", 2, "--json", *common
    )
    lines = json.loads(out)
    assert status == 0
    assert [(-own["dev_accuracy"], own["dev_loss"]) for own in lines] == sorted(
        (-own["dev_accuracy"], own["dev_loss"]) for own in lines
    )
    assert (
        run(
            "fit", train_csv, "--dev", train_csv, "--out", tmp_path / "m", *common, *shlex.split(lines[0]["arguments"])
        )[0]
        == 0
    )
    logits = PromptClassifier.load(tmp_path / "m").predictor_.logits(DATA.rows)
    assert_allclose(accuracy_and_loss(logits, DATA.labels), (lines[0]["dev_accuracy"], lines[0]["dev_loss"]), atol=1e-3)


def test_triggers_lower_the_loss_once_they_are_spelled_out(shallow):
    def loss(template):
        model = make(shallow, template=template)._predictor(("text",))
        scores = model.score(DATA.rows, model.choose(DATA.rows), lambda done: None, whole_vocabulary=True)
        return -scores[np.arange(8), DATA.labels].mean()

    model = (
        make(shallow, template="{text} {soft:2} {mask}.", method="soft-prompt", steps=1).fit(TEXTS, LABELS).predictor_
    )
    whole = [own for own in find_triggers(model, DATA, 6) if own and len(own.split()) == 4]
    assert len(whole) > 1
    assert loss(whole[-1]) < loss(whole[0])


def test_a_search_keeps_the_given_prompt_for_comparison(shallow):
    table = make(shallow, train_layers=0).search(TEXTS, LABELS, find="triggers", iterations=3, finalists=1, triggers=1)
    assert table[table.given].template.tolist() == [TEMPLATE]
    assert table[~table.given].template.str.fullmatch(r"\{text\} It was \w+ \{mask\}\.").tolist() == [True]


def test_trained_places_are_filled_and_braces_kept():
    assert fill_soft("{{soft}} {text} {soft:2} {mask}{soft}", ["a", None, "b"]) == "{{soft}} {text} a {mask} b"
    assert with_soft_before_mask("{{mask}} {text} {mask}.", 2) == "{{mask}} {text} {soft:2} {mask}."


@pytest.mark.real
def test_t5_writes_templates_that_suit_the_words(shallow):
    from jaxprompt.strategies.search.templates import write_templates

    t5 = PromptClassifier("google-t5/t5-small", "{text} {mask}", WORDS)._predictor(("text",))
    rows = [{"text": "a dull, lifeless film."}, {"text": "a warm and funny story."}]
    templates = write_templates(t5, rows, ["terrible", "great"], 4)
    assert any(own.startswith("{text}") for own in templates)
    assert any(own.endswith("{text}") for own in templates)
    assert all(own.count("{mask}") == 1 for own in templates)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"find": "verbs"}, "cannot find 'verbs'"),
        ({}, {"finalist": 1}, "Did you mean 'finalists'"),
        ({}, {"writer": TINY}, "by a T5 model"),
        ({}, {"near": True}, "find words"),
        ({"template": [TEMPLATE] * 2}, {}, "one template at most"),
        ({"template": "{text} {mask} {mask}"}, {}, "one {mask}"),
    ],
)
def test_mistakes_are_named(shallow, options, settings, message):
    with pytest.raises(JaxpromptError, match=message):
        make(shallow, **options).search(TEXTS, LABELS, **settings)


@pytest.mark.parametrize(("kind", "by"), [("gpt2", "global"), (None, "local")])
def test_the_order_of_highest_entropy_is_the_one_shown(family, shallow, tmp_path, kind, by):
    method = Ordered(shots=3, by=by, probes=4, orders=4)
    fitted = make(family(kind) if kind else shallow, method=method).fit(TEXTS, LABELS)
    entropies = method.entropies(fitted.predictor_)
    fitted.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path)
    (chosen,) = loaded.predictor_.choose([{"text": "box"}])
    assert len(entropies) == 4
    assert entropies[tuple(chosen)][by == "local"] == max(own[by == "local"] for own in entropies.values())
    loaded.store.remove([chosen[0] + 1])
    assert len(loaded.predictor_.choose([{"text": "box"}])[0]) == 3


def test_pero_keeps_an_order_and_a_trained_separator(shallow, tmp_path):
    def fit(generations):
        return make(
            shallow,
            steps=None,
            learning_rate=None,
            method=f"pero:shots=2,population=4,generations={generations},learning_rate=0.05",
        ).fit(TEXTS, LABELS)

    def loss(model):
        (order,) = model.choose([{"text": "box"}])
        chosen = [tuple(at for at in order if at != own) for own in range(8)]
        return accuracy_and_loss(logits_in_order(model, DATA.rows, chosen), DATA.labels)[1]

    first, later = fit(1), fit(3)
    assert loss(later.predictor_) < loss(first.predictor_)
    assert not np.allclose(
        first.predictor_.trained_params["prompt.vectors"], later.predictor_.trained_params["prompt.vectors"]
    )
    later.save(tmp_path)
    assert PromptClassifier.load(tmp_path).inspect(["box"])[0]["tokens"].count("<vector>") == 2
    with pytest.raises(JaxpromptError, match="stays frozen"):
        make(shallow, method="pero", train_layers=1).fit(TEXTS, LABELS)


def test_crossover_and_mutation_keep_examples_distinct():
    assert crossover((0, 1, 2, 3), (3, 1, 0, 2), 2) == [(0, 1, 3, 2), (3, 1, 0, 2), (1, 0, 2, 3), (1, 3, 0, 2)]
    population = next_generation([(0, 1, 2), (5, 2, 0)], 200, range(6), np.random.default_rng(0))
    assert population[0] == (0, 1, 2)
    assert {len(set(order)) for order in population} == {3}
    assert {at for order in population for at in order} == set(range(6))
