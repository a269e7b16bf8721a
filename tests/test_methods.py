import json
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, THOROUGH, TINY, WORDS
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from scipy.special import softmax

from jaxprompt import JaxpromptError, PromptClassifier, models, prompts
from jaxprompt.engine.network import Network
from jaxprompt.engine.training import loop
from jaxprompt.engine.training.objective import Visit
from jaxprompt.engine.training.recipe import Shortcuts
from jaxprompt.methods import Component, Demonstrations, Retrieval, SupCon, register
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.registry import BUILT_IN
from jaxprompt.methods.core.sentence_encoder import embed_sentences
from jaxprompt.methods.dart import draw_masked_texts
from jaxprompt.strategies import preparation, training

NEW = ["red box", "a blue one", ""]
DATA = LabelledRows([{"text": text} for text in TEXTS], np.arange(8) % 2)
SOFT = {"soft-prompt", "p-tuning", "warp", "dart"}
MASKED = {"cloze", "demonstrations", "supcon", "retrieval", "warp", "dart", "calibrate", "in-context"}
RIVALS = [SOFT, {"demonstrations", "in-context"}, {"retrieval", "calibrate"}]
TESTED_APART = ("cotrain", "ensemble", "pet", "genpet", "offsets", "ordered", "pero", "auto", "kpt", "lotclass", "pada")
TESTED_APART += ("ptr", "knowprompt", "virtual-words", "spans")
PAIRS = list(combinations([name for name in BUILT_IN if name not in TESTED_APART], 2))
REFUSED = [
    pair
    for pair in PAIRS
    if any(set(pair) <= rivals for rivals in RIVALS) or ("finetune" in pair and set(pair) & MASKED)
]


def fit(method, texts=TEXTS, labels=LABELS, **options):
    settings = QUICK | {"template": TEMPLATE, "words": WORDS, "method": method, "steps": 2} | options
    return PromptClassifier(**settings).fit(texts, labels)


def untrained(method, texts=TEXTS, labels=LABELS, **options):
    return fit(method, texts, labels, train_layers=0, **options)


def shown(classifier, text):
    return classifier.inspect([text])[0]["prompt"]


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair not in REFUSED][:: 1 if THOROUGH else 4], ids="+".join)
def test_every_allowed_pair_trains_and_survives_saving(pair, shallow, tmp_path, monkeypatch):
    starts, add = [], preparation.add_parameters
    monkeypatch.setattr(preparation, "add_parameters", lambda *args: starts.append((both := add(*args))[0]) or both)
    # One tuned layer, or none beside a trained prompt, keeps compilation short.
    method = ["retrieval:neural=true" if name == "retrieval" else name for name in pair]
    classifier = fit(method, model=shallow, train_layers=None if {*SOFT - {"dart"}, "prefix"} & set(pair) else 1)
    assert len(classifier.history_.losses) == 2
    start, trained = starts[0], classifier.predictor_.trained_params
    for part in classifier.predictor_.task.method:
        start = part.derive(start)
    assert max(np.abs(array - start[name]).max() for name, array in trained.items() if name in start) > 1e-5
    classifier.save(tmp_path / "model")
    assert_array_equal(PromptClassifier.load(tmp_path / "model").predict_proba(NEW), classifier.predict_proba(NEW))


@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_other_pairs_are_refused_by_name(pair):
    with pytest.raises(JaxpromptError, match="{!r} and {!r} cannot be combined".format(*pair)):
        compose(pair)


def test_settings_in_a_name():
    assert compose(["supcon:temperature=1,summed=True,augment=rs", "demonstrations"]) == compose(
        [Demonstrations(), SupCon(temperature=1.0, summed=True, augment="rs")]
    )


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("supcon:temprature=1", {}, "Did you mean 'temperature'"),
        ("supcon:augment=all", {}, "augment cannot be 'all'.*'templates'"),
        ("retrieval:k=0", {}, "k cannot be 0"),
        ("retrieval:weight=2", {}, "weight must be at most 1"),
        (["supcon", "dart:fluency=1"], {}, "both decide the second loss"),
        ("demonstrations", {"words": None}, "needs a label word"),
        ("demonstrations", {"max_length": 18}, "do not fit in max_length=18"),
        ("supcon", {"views": ["{other} {mask}"]}, "may use only"),
        ("cloze", {"template": "{soft} {text} {mask}"}, "needs a method that trains it"),
    ],
)
def test_mistakes(method, options, message):
    with pytest.raises(JaxpromptError, match=message):
        fit(method, **options)


@pytest.mark.parametrize(
    ("method", "layers"),
    [
        pytest.param(["demonstrations", "supcon", "retrieval"], "all", marks=pytest.mark.thorough),
        (["supcon:summed=true", "retrieval:neural=false"], 1),
    ],
)
def test_shortcuts_leave_composed_methods_unchanged(method, layers, monkeypatch):
    options = {
        "train_layers": layers,
        "steps": 5,
        "learning_rate": 1e-3,
        "words": {"negative": "awful", "positive": "great"} if layers == 1 else WORDS,
    }
    fast = fit(method, **options)
    monkeypatch.setattr(training, "plan_layout", partial(training.plan_layout, allowed=Shortcuts(False, False, False)))
    plain = fit(method, **options)
    assert_allclose(fast.history_.losses, plain.history_.losses, atol=1e-4)
    assert_allclose(fast.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-4)


def test_demonstrations_are_one_per_class_and_never_the_row_itself():
    classifier = untrained("demonstrations", ["No", "Yes", "red"], ["negative", "positive", "positive"])
    assert shown(classifier, "Yes") == "<s>Yes It was<mask>.</s>No It was terrible.</s>red It was great.</s>"
    assert shown(classifier, "No").count("</s>") == 2


def test_demonstrations_are_redrawn_in_training_and_follow_the_text_in_prediction():
    classifier = untrained("demonstrations:samples=3")
    model = classifier.predictor_
    drawn = preparation._redraw(model, DATA, [Visit(step, 0) for step in range(20)]).examples
    assert len({tuple(prompt.ids) for (prompt,) in drawn}) > 5
    passes = model.run(model.examples([{"text": NEW[0]}], draws=3), Network.logits)
    assert np.ptp(passes, axis=0).max() > 1e-3
    assert_allclose(classifier.predict_proba(NEW[::-1])[-1], softmax(passes.mean(axis=0)), atol=1e-5)


def test_long_demonstrations_leave_the_row_half_of_the_room():
    classifier = untrained("demonstrations", ["~" * 99, "^" * 99], LABELS[:2], max_length=57)
    (report,) = classifier.inspect(["%" * 99])
    assert [report["prompt"].count(mark) for mark in "%~^"] == [20, 10, 11]
    assert len(report["tokens"]) == 57


def test_the_similarity_filter_draws_from_the_nearest():
    model = untrained(Demonstrations(similar_share=0.25, encoder=TINY)).predictor_
    vectors = embed_sentences(TINY, None, ["red box", *TEXTS])
    cosines = vectors[1:] @ vectors[0] / np.linalg.norm(vectors[1:], axis=1)
    nearest = [TEXTS[label + 2 * cosines[label::2].argmax()] for label in range(2)]
    assert [
        [item.row["text"] for item in draw] for draw in model.present(model.choose([{"text": "red box"}], draws=5))
    ] == [nearest] * 5


def test_supcon_views():
    model = untrained(["demonstrations", "supcon"], views=["No {mask} {text}", "Yes {text} {mask}"]).predictor_
    visits = [Visit(step, 3) for step in range(8)]
    views, labels = SupCon().draw_views(model, DATA, visits)
    assert [first for first, _ in views] == [prompt for (prompt,) in preparation._redraw(model, DATA, visits).examples]
    seconds = [model.tokenizer.decode(second.ids) for _, second in views]
    assert {text[3:5] for text in seconds} == {"No", "Ye"}
    assert all(text.count(text[3:5]) == 3 for text in seconds)
    assert labels.tolist() == [1] * 8

    ((first, second),), labels = SupCon(augment="rs", supervised=False).draw_views(model, DATA, visits[:1])
    assert first != second
    assert sorted(model.tokenizer.decode(first.ids)) == sorted(model.tokenizer.decode(second.ids))
    assert labels.tolist() == [3]


def test_supcon_takes_its_own_step_before_the_cloze_step():
    cloze, idle, active = (
        fit(method, train_layers=1).history_.losses for method in ("cloze", "supcon:rate_factor=0", "supcon")
    )
    assert_allclose(idle, cloze, atol=1e-5)
    assert abs(active[0] - cloze[0]) > 1e-3


def test_retrieval_interpolates_with_the_neighbours_it_shows():
    classifier = untrained(Retrieval(k=3, weight=0.4, temperature=5))
    apply, params = models.load(TINY)
    keys = classifier.predictor_.network.transformer(params).word_features(
        apply(params, prompts.encode(TINY, TEMPLATE, [NEW[0], *TEXTS]), hidden=True), "float32"
    )[:, 0]
    scores = np.asarray(keys[1:] @ keys[0]) / 5
    nearest = np.argsort(-scores)[:3]
    (found,) = classifier.store.neighbours(NEW[:1])
    assert [(near["id"], near["input"]["text"], near["label"]) for near in found] == [
        (at + 1, TEXTS[at], LABELS[at]) for at in nearest
    ]
    assert_allclose([near["share"] for near in found], softmax(scores[nearest]), atol=1e-5)
    plain = PromptClassifier(template=TEMPLATE, words=WORDS, **QUICK).predict_proba(NEW[:1])[0]
    votes = np.bincount(nearest % 2, softmax(scores[nearest]), 2)
    assert_allclose(classifier.predict_proba(NEW[:1])[0], 0.6 * plain + 0.4 * votes, atol=1e-5)


def test_training_excludes_an_example_from_its_own_neighbours():
    # With one example a class, no other example has its label, so every loss gets the capped weight.
    plain, guided = (
        fit(method, TEXTS[:2], LABELS[:2], train_layers=1).history_.losses[0]
        for method in ("cloze", "retrieval:neural=false,beta=0.5,cap=4")
    )
    assert guided == pytest.approx(3 * plain, rel=1e-4)


def test_neural_demonstrations_reach_the_model_but_not_the_keys():
    neural, plain = (untrained(Retrieval(neural=neural, weight=0.0)) for neural in (True, False))
    assert shown(neural, "a") == "<s>a It was<mask>.</s><vector> terrible<vector> great"
    assert_allclose(*(classifier.predictor_.memory.arrays["store.keys"] for classifier in (neural, plain)), atol=1e-5)
    before = neural.predict_proba(NEW)
    assert_allclose(neural.predict_proba(NEW[1:2]), before[1:2], atol=1e-5)
    neural.store.remove([1, 3, 5, 7])  # leaves one class with nothing to retrieve
    assert np.abs(neural.predict_proba(NEW) - before).max() > 1e-3


def test_the_store_follows_the_weights_that_were_kept(monkeypatch):
    seen, step = [], loop.training_steps
    monkeypatch.setattr(loop, "training_steps", lambda *args: seen.append(args[3]["store.keys"]) or step(*args))
    model = fit("retrieval:neural=false", train_layers=1, steps=5).predictor_
    assert all(np.abs(np.diff(seen, axis=0)).max(axis=(1, 2)) > 1e-3)
    assert_array_equal(model.memory.arrays["store.keys"], model.arrays_for(DATA.rows)["store.keys"])


def test_editing_the_store(tmp_path):
    classifier = untrained(Retrieval(k=1, weight=1.0))
    (own,) = classifier.store.add(["green green"], ["negative"])
    assert (own, classifier.store.neighbours(["green green"])[0][0]["id"]) == (9, 9)
    assert classifier.predict(["green green"])[0] == "negative"
    classifier.store.relabel({own: "positive"})
    classifier.store.remove([1, 2])
    classifier.save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model", mmap=True)
    assert loaded.predict(["green green"])[0] == "positive"
    keys = loaded.predictor_.memory.arrays["store.keys"]
    assert isinstance(keys, np.memmap)
    assert loaded.predictor_.params()["store.keys"].unsafe_buffer_pointer() == keys.ctypes.data
    loaded.store.remove([own])
    assert loaded.store.add(["No"], ["negative"]) == [10]
    assert [entry["id"] for entry in loaded.store] == [3, 4, 5, 6, 7, 8, 10]
    for mistake, message in (
        (lambda: loaded.store.remove([1]), "no example with the id 1"),
        (lambda: loaded.store.relabel({3: "postive"}), "Did you mean 'positive'"),
        (lambda: loaded.store.remove(range(3, 9)) or loaded.store.remove([10]), "would empty"),
        (lambda: loaded.export(tmp_path / "exported"), "cannot be exported"),
    ):
        with pytest.raises(JaxpromptError, match=message):
            mistake()


def test_retrieval_from_unlabelled_text():
    options = QUICK | {"template": TEMPLATE, "words": WORDS}
    classifier = PromptClassifier(method="retrieval:centre=false", **options)
    with pytest.raises(JaxpromptError, match="needs labelled rows"):
        classifier.predict(NEW)
    classifier.fit(unlabeled=TEXTS)
    assert [entry["label"] for entry in classifier.store] == PromptClassifier(**options).predict(TEXTS).tolist()
    assert classifier.predictor_.trained_params == {}
    assert classifier.predict_proba(NEW).shape == (3, 2)
    with pytest.raises(JaxpromptError, match="Only 'calibrate', 'retrieval', 'kpt'"):
        PromptClassifier(**options).fit(unlabeled=TEXTS)


@pytest.mark.parametrize(
    ("method", "saved", "prompt"),
    [
        ("soft-prompt:length=2", {"prompt.vectors": (2, 32)}, "<s><vector><vector>a It was<mask>.</s>"),
        ("p-tuning:length=3", {"prompt.vectors": (3, 32)}, "<s><vector><vector>a It was<mask>.<vector></s>"),
        ("prefix", {"prompt.prefixes": (3, 2, 5, 32)}, "<s>a It was<mask>.</s>"),
        (
            "warp:length=2",
            {"prompt.vectors": (2, 32), "head.class_vectors": (2, 32), "head.class_biases": (2,)},
            "<s><vector>a It was<mask>.<vector></s>",
        ),
        (
            "dart:fluency=0.1",
            {"prompt.vectors": (3, 32), "head.class_vectors": (2, 32), "head.class_biases": (2,)},
            "<s>a<vector><vector><mask><vector></s>",
        ),
    ],
)
def test_a_frozen_backbone_learns_through_its_prompt_alone(method, saved, prompt, tmp_path):
    classifier = untrained(method, steps=60, learning_rate=1e-2)
    assert classifier.history_.losses[-1] < 0.9 * classifier.history_.losses[0]
    assert shown(classifier, "a") == prompt
    trained = classifier.predictor_.params()
    for name, original in models.load(TINY)[1].items():
        assert_array_equal(trained[name], original)
    classifier.save(tmp_path / "model")
    assert {
        name: array.shape for name, array in load_file(next((tmp_path / "model").glob("weights-*"))).items()
    } == saved


@pytest.mark.parametrize("method", ["soft-prompt", "prefix", "p-tuning", "warp"])
def test_a_prompt_can_be_tuned_with_the_backbone(method):
    classifier = fit(method, template="{text} {soft:2} {mask}" if method != "prefix" else TEMPLATE, train_layers=1)
    assert {name.partition(".")[0] for name in classifier.predictor_.trained_params} >= {"layers", "prompt"}
    assert method == "prefix" or shown(classifier, "a") == "<s>a<vector><vector><mask></s>"


def test_dart_starts_as_cloze_and_masks_only_text():
    classifier = untrained("dart", learning_rate=1e-12)
    assert_allclose(
        classifier.predict_proba(NEW),
        PromptClassifier(template=TEMPLATE, words=WORDS, **QUICK).predict_proba(NEW),
        atol=1e-5,
    )
    model = classifier.predictor_
    examples, targets = draw_masked_texts(model, DATA, [Visit(step, 7) for step in range(12)])
    ((original,),) = model.examples(DATA.rows[7:])
    assert set(targets[:, 0]) == {0, 1}
    for (prompt,), (right, token, *rest) in zip(examples, targets, strict=True):
        assert (original.ids[prompt.output_positions[0]], prompt.ids[prompt.output_positions[0]], set(rest)) == (
            token,
            model.tokenizer.mask,
            {-1},
        )
        assert prompt.ids[original.output_positions[0]] == (-5 if right else -4)


def test_three_methods_and_the_store_from_the_command_line(run, train_csv, tmp_path):
    model = tmp_path / "model"
    common = ["--out", model, "--model", TINY, "--words", "negative=terrible", "positive=great"]
    status, _, err = run(
        "fit",
        train_csv,
        "--dev",
        train_csv,
        *common,
        "--method",
        "demonstrations",
        "supcon",
        "retrieval",
        "--views",
        "{mask}: {text}",
        "--steps",
        2,
        "--train-layers",
        1,
    )
    assert status == 0
    assert "contains 8 training texts" in err
    assert json.loads((model / "jaxprompt.json").read_text())["contains_training_texts"] is True
    assert "neighbour   id" in run("inspect", train_csv, "--model", model)[1]
    assert run("store", "--model", model, "--add", train_csv, "--relabel", "1=positive", "--remove", 2, 3)[0] == 0
    entries = [json.loads(line) for line in run("store", "--model", model)[1].splitlines()]
    assert (len(entries), entries[0]) == (14, {"id": 1, "input": {"text": TEXTS[0]}, "label": "positive"})
    assert run("fit", "--unlabeled", train_csv, *common, "--method", "retrieval", "--overwrite")[0] == 0
    assert len(run("predict", train_csv, "--model", model)[1].splitlines()) == 8


def test_mistakes_in_a_method_of_ones_own():
    class Undecorated(Component):
        name = "biased"
        bias: float = -1.0

    with pytest.raises(JaxpromptError, match="needs @dataclass"):
        register(Undecorated)
    biased = dataclass(frozen=True)(Undecorated)
    assert biased(-2).bias == -2
    with pytest.raises(JaxpromptError, match=r"Write Undecorated\(\)"):
        compose(biased)
