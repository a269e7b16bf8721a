import json

import jax
import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, WORDS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.engine import prediction
from jaxprompt.engine.training import footprint
from jaxprompt.methods import Pet
from jaxprompt.strategies.pet import draw_pseudo_labelled

TEMPLATES = [TEMPLATE, "{mask} : {text}", "{text} and the box is {mask}"]
EACH = [WORDS, {"negative": "bad", "positive": ["good", "great"]}, {"negative": "red", "positive": "No good"}]
NEW = ["red box", "a blue one", ""]


@pytest.fixture(scope="module")
def make(shallow):
    def make(method=None, **options):
        settings = QUICK | {"model": shallow, "template": TEMPLATES, "words": WORDS, "method": method} | options
        return PromptClassifier(**settings)

    return make


def alone(make, method=None, **options):
    return np.stack(
        [
            make(method, template=own, words=words, **options).predict_proba(NEW)
            for own, words in zip(TEMPLATES, EACH, strict=True)
        ]
    )


@pytest.mark.parametrize(("kind", "method"), [(None, []), (None, ["calibrate"]), ("t5", [])])
def test_packed_members_predict_as_they_do_alone(make, family, kind, method):
    options = {"model": family(kind)} if kind else {}
    each = alone(make, method, **options)
    assert np.ptp(each, axis=0).max() > 1e-3
    mixture = make(["ensemble:form=mixture", *method], words=EACH, **options).predict_proba(NEW)
    assert_allclose(mixture, each.mean(axis=0), atol=1e-5)
    product = make(method, words=EACH, **options).predict_proba(NEW)
    assert_allclose(product, softmax(np.log(each).mean(axis=0), axis=1), atol=1e-5)


def test_members_share_their_batches(make, monkeypatch):
    seen, step = [], prediction.prediction_step
    monkeypatch.setattr(prediction, "prediction_step", lambda *args: seen.append(args[3]) or step(*args))
    make().predict(NEW)
    (batch,) = seen
    assert sorted(batch.members[batch.indices >= 0]) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("ensemble:rule=top-k,top=2", EACH[:2] + EACH[:1]),
        ("ensemble:rule=learned,shared=false", WORDS),
        (["supcon", "ensemble:rule=vote"], None),
        ("ensemble:rule=soft", WORDS),
        ("ensemble:rule=input", WORDS),
    ],
)
def test_an_ensemble_learns_and_is_saved_whole(make, tmp_path, method, words):
    rate = {"learning_rate": 0.1} if "soft" in method else {"steps": 64}
    fitted = make(method, words=words, **rate).fit(TEXTS, LABELS, dev=(TEXTS[:4], LABELS[:4]))
    assert fitted.history_.losses[-1] < fitted.history_.losses[0]
    report = fitted.evaluate(TEXTS, LABELS)
    assert "soft" in method or [report["accuracy"], *(own["score"] for own in report["members"])] == [1] * 4
    assert [own["template"] for own in fitted.members_] == TEMPLATES
    assert sum(own["weight"] for own in fitted.members_) == pytest.approx(1)
    fitted.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path)
    assert loaded.members_ == fitted.members_
    assert_allclose(loaded.predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-6)
    assert len(clone(loaded).template) == 3


def test_accuracy_weights_are_from_before_tuning(make):
    words = [WORDS, {"negative": "great", "positive": "terrible"}]
    texts, labels = TEXTS[:7], LABELS[:7]
    before = np.array([make(template=TEMPLATE, words=own).score(texts, labels) for own in words])
    fitted = make("ensemble:rule=accuracy,shared=false", template=TEMPLATE, words=words).fit(texts, labels)
    assert before[0] != before[1]
    assert_allclose([own["weight"] for own in fitted.members_], before / before.sum(), atol=1e-6)
    assert_allclose([own["score"] for own in fitted.members_], before, atol=1e-6)


def test_members_side_by_side_end_as_they_do_alone(make, monkeypatch):
    monkeypatch.setattr(footprint.Footprint, "room", lambda self: 2)
    members = make("ensemble:shared=false", steps=5).fit(TEXTS, LABELS).predictor_.members
    rows = [{"text": text} for text in NEW]
    single = make(template=TEMPLATES[2], seed=2, steps=5).fit(TEXTS, LABELS)
    assert_allclose(members[2].logits(rows), single.predictor_.logits(rows), atol=1e-4)


def test_each_member_keeps_a_store_that_can_be_edited(make, tmp_path):
    fitted = make("retrieval:weight=1,k=1", template=TEMPLATES[:2], train_layers=0).fit(TEXTS, LABELS)
    fitted.store.add(["good"], ["positive"])
    fitted.store.relabel({1: "positive"})
    fitted.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path, mmap=True)
    assert max(own["score"] for own in loaded.members_) < 1  # no row has retrieved itself
    assert [len(own.memory.arrays["store.keys"]) for own in loaded.predictor_.members] == [9, 9]
    assert_allclose(loaded.predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-6)
    assert len(loaded.inspect(NEW, rows=1)[0]["members"]) == 2


@pytest.mark.parametrize("kind", [None, "gpt2"])
def test_an_inputs_likelihood_is_that_of_its_own_tokens(make, family, shallow, kind):
    from jaxprompt import models, prompts

    model, template = family(kind) if kind else shallow, "It was {text} is {mask}"
    prompt_model = make(model=model, template=template)._predictor(("text",))
    ids, (apply, params) = prompt_model.tokenizer.encode([" red box"])[0], models.load(model)
    tokens = prompts.encode(model, template, ["red box"])
    places = np.flatnonzero(np.isin(tokens.ids[0], ids))
    if kind is None:
        tokens.ids[0, places] = prompt_model.tokenizer.mask
    tokens = tokens._replace(output_positions=places[None] - bool(kind), outputs=np.arange(len(places))[None])
    log_probs = jax.nn.log_softmax(apply(params, tokens))[0]
    assert_allclose(
        prompt_model.input_log_probs([{"text": "red box"}]), log_probs[np.arange(len(ids)), ids].sum(), atol=1e-4
    )


def test_every_template_scores_as_many_tokens_when_there_is_no_start_token(make, family):
    model = make(model=family("gpt2"), template="{text} It was {mask}")._predictor(("text",))
    model.tokenizer.start = []
    assert model.template_encoder.hiding([[7, 8]], range(2)).scored == ((0, 7), (1, 8))


def test_saved_probabilities_are_an_ensemble_of_their_prompts(data_folder):
    files = [data_folder / f"gpt3-outputs/cb-{name}" for name in ("calibration.json", "train.jsonl", "test.jsonl")]
    mixture = PromptClassifier(probabilities=files, method="ensemble:rule=top-k,top=1", verbose=False).fit(files[1])
    best = np.argmax([own["score"] for own in mixture.members_])
    report = mixture.evaluate(files[2])
    assert [own["weight"] for own in report["members"]] == np.eye(4)[best].tolist()
    assert report["accuracy"] == report["members"][best]["score"]


def test_the_command_line_takes_repeated_templates(run, shallow, train_csv, tmp_path):
    prompts = ["--template", TEMPLATES[0], "--words", "negative=terrible", "positive=great"]
    prompts += ["--template", TEMPLATES[1], "--words", "negative=bad", "positive=good,great"]
    status, _, said = run("fit", train_csv, "--model", shallow, "--steps", 2, "--out", tmp_path / "m", *prompts)
    assert status == 0
    assert repr(TEMPLATES[1]) in said
    members = json.loads(run("evaluate", train_csv, "--model", tmp_path / "m", "--json")[1])["members"]
    assert [own["words"]["positive"] for own in members] == [["great"], ["good", "great"]]
    assert "weight  accuracy" in run("evaluate", train_csv, "--model", tmp_path / "m")[1]
    assert run("inspect", train_csv, "--rows", 1, "--model", shallow, *prompts)[1].count("  member  ") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": EACH[:2]}, "3 templates and 2 sets of words"),
        ({"template": []}, "0 templates"),
        ({"words": [WORDS, WORDS, {"a": "red", "b": "blue"}]}, "the same classes"),
        ({"method": "finetune"}, "needs a mask"),
        ({"method": ["soft-prompt", "ensemble:shared=true"]}, "share a model only if"),
        ({"method": ["supcon", "ensemble:rule=soft"]}, "no other method"),
        ({"method": "ensemble:rule=accuracy", "words": None}, "needs label words"),
        ({"method": "ensemble:top=2"}, "is for the rule 'top-k'"),
        ({"method": "ensemble:rule=soft", "train_layers": "all"}, "keeps the backbone frozen"),
        ({"method": "pet"}, "needs unlabelled texts"),
        ({"method": "genpet"}, "is for a generator"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises(JaxpromptError, match=message):
        make(**options).fit(TEXTS, LABELS)


def test_what_an_ensemble_cannot_do_is_refused(make, tmp_path):
    with pytest.raises(JaxpromptError, match="needs labelled rows"):
        make("ensemble:rule=learned").predict(NEW)
    with pytest.raises(JaxpromptError, match="Only 'pet' takes several"):
        make("cotrain").fit(unlabeled=TEXTS)
    with pytest.raises(JaxpromptError, match="teachers with weights to tune"):
        make("pet:generations=2", train_layers=0, template=np.array(TEMPLATES)).fit(TEXTS, LABELS, unlabeled=TEXTS)
    with pytest.raises(JaxpromptError, match="cannot be exported"):
        make().export(tmp_path)


POOL = [
    f"{colour} {template_encoder}"
    for template_encoder in ("box", "is it", "the office", "on it")
    for colour in ("red red", "blue blue")
]


def test_pets_student_learns_what_its_teachers_know(make, tmp_path):
    fitted = make("pet:mlm=0.01,generations=2,student_steps=30", template=TEMPLATES[:2]).fit(
        TEXTS, LABELS, unlabeled=POOL
    )
    assert fitted.score(POOL, LABELS) == fitted.teachers_.score(POOL, LABELS) == 1
    fitted.save(tmp_path)
    loaded = PromptClassifier.load(tmp_path)
    assert [part.name for part in loaded.method] == ["finetune"]
    assert_array_equal(loaded.predict(POOL), LABELS)


def test_pet_with_no_labels_distils_the_zero_shot_ensemble(make):
    fitted = make("pet:student_steps=300,temperature=1", template=TEMPLATES[:2]).fit(unlabeled=POOL)
    assert_allclose(fitted.predict_proba(POOL), make(template=TEMPLATES[:2]).predict_proba(POOL), atol=0.05)
    assert (
        make("pet:generations=2,student_steps=2", steps=2, template=TEMPLATE)
        .fit(unlabeled=POOL)
        .teachers_.predictor_.trained_params
    )


def test_ipets_generations_grow_in_the_labels_proportions():
    assert [Pet().quotas(np.array([6, 4]), generation, 1000).tolist() for generation in (1, 2)] == [[24, 16], [144, 96]]
    assert [Pet().quotas(np.zeros(2), generation, 40).tolist() for generation in (1, 2)] == [[5, 5], [20, 20]]
    random = np.random.default_rng(0)
    assert Pet().labellers(0, 2, random).tolist() == [1]
    assert len(others := Pet().labellers(3, 9, random)) == 2
    assert 3 not in others


def test_ipet_falls_back_to_the_likeliest_texts_of_a_class_never_predicted():
    logits = np.array([[3.0, 0], [1, 0], [2, 0]])
    places, labels = draw_pseudo_labelled(logits, np.array([4, 2]), np.random.default_rng(0))
    assert labels.tolist() == [0, 0, 0, 0, 1, 1]
    assert places[4:].tolist() == [1, 2]
