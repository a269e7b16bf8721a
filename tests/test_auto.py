import json
import shlex
import shutil
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import LABELS, TEXTS, TINY, WORDS, write_csv
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.base import clone

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.metrics.scores import calibration_error
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.prompts.questions import questions
from jaxprompt.prompts.template import parse_template
from jaxprompt.shell import as_arguments
from jaxprompt.strategies.auto import probes, stacking, unlabelled
from jaxprompt.strategies.auto.candidates import Candidate
from jaxprompt.strategies.auto.explaining import as_text
from jaxprompt.strategies.auto.language import foreign_share
from jaxprompt.strategies.auto.probes import Probe, Targets
from jaxprompt.strategies.auto.stacking import LabelledFeatures

pytestmark = pytest.mark.usefixtures("tiny_defaults")
PLAIN = {"precision": "float32", "verbose": False}
PIECES = [Probe("", probes.discriminant, part) for part in (slice(0, 12), slice(12, 24))]
FAST = PLAIN | {"method": "auto:fast=true"}


def clusters(counts, gap, seed=0, width=12):
    """Features whose first half tells the classes apart, and whose second half is noise."""
    labels = np.repeat(np.arange(len(counts)), counts)
    features = np.random.default_rng(seed).normal(size=(len(labels), 2 * width)).astype(np.float32)
    features[np.arange(len(labels)), labels] += gap
    return LabelledFeatures(features, Targets(np.eye(len(counts), dtype=np.float32)[labels], True))


def stacked(train, dev=None, texts=None):
    folds = stacking.assign_folds(train.targets, texts or list(map(str, range(len(train.features)))), 0)
    stacking_weights = stacking.weigh(PIECES, train, folds, len(folds), dev)
    return stacking_weights, stacking.combine(PIECES, stacking_weights, train)


@pytest.mark.parametrize("counts", [(40, 40, 40), (200, 30, 10)])
def test_stacking_ignores_noise_and_is_calibrated(counts):
    stacking_weights, head = stacked(clusters(counts, 2))
    features, (gold, *_) = clusters([20 * count for count in counts], 2, seed=1)
    shares = softmax(head(features), axis=1)
    right = shares.argmax(axis=1) == gold.argmax(axis=1)
    assert stacking_weights.weights[0] > 4 * stacking_weights.weights[1]
    assert right.mean() > 0.8
    assert calibration_error(shares.max(axis=1), right) < 0.06
    assert_allclose(shares.mean(axis=0), gold.mean(axis=0), atol=0.05)


@pytest.mark.parametrize("rows", [4, 100])
def test_rows_that_are_all_right_leave_half_a_row_of_doubt(rows):
    gold = np.eye(2)[np.arange(rows) % 2]
    inverse_temperature = stacking._inverse_temperature(20 * gold, Targets(gold, True))
    assert softmax([20 * inverse_temperature, 0])[1] == pytest.approx(0.5 / (rows + 1), rel=0.01)
    assert stacking._inverse_temperature(gold / 10, Targets(gold, True)) == pytest.approx(1, abs=1e-3)


def with_and_without_texts(train, pool):
    """The probabilities of the pool's rows without and with self-training on them, and their estimated class shares."""
    stacking_weights, head = stacked(train)
    best = Candidate([], PIECES, stacking_weights, train, None, np.zeros(len(train.features), bool))
    taught, shares = unlabelled.learn_from_unlabelled(best, pool.features)
    heads = head.times(stacking_weights.inverse_temperature), taught
    return *(softmax(head(pool.features), axis=1) for head in heads), shares


@pytest.mark.parametrize(
    ("labelled", "texts"), [((8, 8), (200, 200)), ((8, 8), (380, 20)), ((30, 5), (200, 200)), ((30, 5), (340, 60))]
)
def test_unlabelled_texts_help_whatever_the_class_shares(labelled, texts):
    gains, errors = [], []
    for seed in range(8):
        pool = clusters(texts, 2.5, seed=100 + seed)
        before, after, shares = with_and_without_texts(clusters(labelled, 2.5, seed), pool)
        gold = pool.targets.matrix.argmax(axis=1)
        gains.append((after.argmax(axis=1) == gold).mean() - (before.argmax(axis=1) == gold).mean())
        errors.append(abs(shares[0] - texts[0] / 400))
        assert after.max(axis=1).mean() < before.max(axis=1).mean() + 0.08
    assert np.mean(gains) > 0
    assert np.mean(errors) < max(0.05, 0.8 * abs(labelled[0] / sum(labelled) - texts[0] / 400))


@pytest.mark.parametrize(("labelled", "self_trains"), [((16, 8), True), ((17, 8), False)])
def test_self_training_is_skipped_if_one_class_has_over_twice_the_rows_of_another(labelled, self_trains):
    before, after, _ = with_and_without_texts(clusters(labelled, 1.5), clusters((200, 200), 1.5, seed=1))
    change = np.log(after[:, 0] / after[:, 1]) - np.log(before[:, 0] / before[:, 1])
    assert (change.std() > 1e-3) == self_trains  # the class shares alone move every row equally


def test_the_estimate_is_not_raised_by_weighing_many_useless_probes():
    pieces = [Probe("", probes.discriminant, slice(at, at + 1)) for at in range(24)]
    found = []
    for seed in range(20):
        train = clusters((8, 8), 0, seed)
        folds = stacking.assign_folds(train.targets, list(map(str, range(16))), 0)
        found.append(stacking.weigh(pieces, train, folds, 16).held_out.accuracy())
    assert np.mean(found) < 0.58


def test_a_small_class_is_not_pushed_away_by_the_noise_in_its_mean():
    recalls = []
    for seed in range(10):
        features, (gold, *_) = clusters((200, 200), 3, seed=100 + seed, width=100)
        right = probes.discriminant(*clusters((40, 4), 3, seed, width=100))(features).argmax(axis=1) == gold.argmax(
            axis=1
        )
        recalls.append(right.reshape(2, -1).mean(axis=1))
    large, small = np.mean(recalls, axis=0)
    assert abs(large - small) < 0.15


def test_class_names_pull_the_means_only_by_their_differences():
    train, (features, (gold, *_)) = clusters((2, 2, 2), 3, width=40), clusters((100, 100, 100), 3, seed=1, width=40)
    names = np.eye(3, 80, dtype=np.float32)
    plain, named, shifted = (
        probes.discriminant(*train, given)(features)
        for given in (None, probes.ClassNames(names), probes.ClassNames(5 * names + 7))
    )
    assert (named.argmax(axis=1) == gold.argmax(axis=1)).mean() > (
        plain.argmax(axis=1) == gold.argmax(axis=1)
    ).mean() + 0.1
    assert_allclose(named, shifted, atol=1e-4)


def test_copies_of_a_row_do_not_vouch_for_each_other():
    features, targets = clusters((8, 8), 0, seed=1)
    places = np.tile(np.arange(16), 4)
    copies = LabelledFeatures(features[places], targets.only(places))
    assert (
        stacked(copies, texts=list(map(str, places)))[0].held_out.accuracy()
        < 0.75
        < stacked(copies)[0].held_out.accuracy()
    )


def test_dev_rows_weigh_the_evidence_where_training_rows_cannot():
    train = clusters((1, 1), 6)
    assert stacked(train)[0].held_out.accuracy() is None
    stacking_weights, _ = stacked(train, clusters((50, 50), 6, seed=1))
    assert stacking_weights.held_out.accuracy() > 0.8
    assert stacking_weights.weights[0] > 2 * stacking_weights.weights[1]


@pytest.mark.parametrize("counts", [(4, 4, 4), (40, 40, 40)])
def test_the_discriminant_is_the_same_from_either_system(counts):
    features, targets = clusters(counts, 2)
    scaled = features * probes._evening(features)
    means = np.stack([scaled[column > 0].mean(axis=0) for column in targets.matrix.T])
    spread = scaled - targets.matrix @ means
    metric, gaps = np.linalg.inv(spread.T @ spread + 2 * np.eye(24)), scaled[:, None] - means
    expected = softmax(-np.einsum("ncd,de,nce->nc", gaps, metric, gaps) / 2, axis=1)
    assert_allclose(softmax(probes.discriminant(features, targets)(features), axis=1), expected, atol=1e-5)


def test_nearest_mean_finds_a_middle_class():
    inputs = np.repeat([[-1.0], [0.0], [1.0]], 2, axis=0)
    found = probes.nearest_mean(inputs, Targets(np.repeat(np.eye(3), 2, axis=0), True))
    assert found(inputs).argmax(axis=1).tolist() == [0, 0, 1, 1, 2, 2]


def test_calibration_error():
    assert calibration_error([0.95, 0.95, 0.55, 1.0], [True, False, True, True]) == pytest.approx((0.9 + 0.45) / 4)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["Sci/Tech", "NOT_SPAM", "cardLost"], ["sci tech", "not spam", "card lost"]),
        (["windows 7", "windows 10", "mac", "linux"], ["windows 7", "windows 10", "mac", "linux"]),
        (["好", "差"], ["好", "差"]),
        *[(names, None) for names in ([0, 1], [False, True], ["A", "B"], ["no", "yes"], ["class 1", "class 2"])],
    ],
)
def test_words_from_names(names, words):
    assert words_from_names(names) == words


def test_a_word_in_a_question_stays_text():
    template = parse_template(questions(["text"], ["{mask}", "{secret}"])[0])
    assert (template.fields, template.masks) == (("text",), 1)


def test_the_default_explains_itself_in_options_that_repeat_it(run, train_csv, tmp_path):
    status, _, errors = run("fit", train_csv, "--out", tmp_path / "first", "--precision", "float32")
    assert status == 0
    first = PromptClassifier.load(tmp_path / "first").set_params(**PLAIN)
    explanation, expected = first.explanation_, first.predict_proba(TEXTS)
    assert first.predict(TEXTS).tolist() == LABELS
    assert explanation["words"] == {"negative": ["negative"], "positive": ["positive"]}
    assert explanation["options"]["template"] == explanation["tried"][0]["template"]
    assert len(explanation["tried"]) == 1
    assert sum(own["share"] for own in explanation["evidence"]) == pytest.approx(1)
    assert "red red" not in (tmp_path / "first/jaxprompt.json").read_text()

    printed = errors.partition("The same choice as options: ")[2].splitlines()[0]
    assert run("fit", train_csv, "--out", tmp_path / "again", "--precision=float32", *shlex.split(printed))[0] == 0
    repeats = [
        PromptClassifier.load(tmp_path / "again").set_params(**PLAIN),
        PromptClassifier(**explanation["options"], **PLAIN).fit(TEXTS, LABELS),
        clone(first).fit(TEXTS, LABELS),
    ]
    for again in repeats:
        assert_allclose(again.predict_proba(TEXTS), expected, atol=1e-3)
    assert "members" in json.loads(run("inspect", train_csv, "--model", tmp_path / "first", "--json")[1])[0]


def test_arguments_survive_a_shell():
    template = "{text}\n'$(x)' \\ \x1b é {mask}"
    command = f"printf %s {as_arguments({'template': template})}"
    assert command.isprintable()
    assert subprocess.run(["bash", "-c", command], capture_output=True).stdout.decode() == f"--template={template}"


def test_what_is_given_is_used(family):
    template, numbers = "{text} So? {mask}", [0, 1] * 4
    given = PromptClassifier(template=template, words={0: "bad", 1: "good", 2: "so so"}, **PLAIN).fit(TEXTS, numbers)
    assert given.explanation_["options"] | {"method": 0} == {
        "method": 0,
        "model": family("t5"),
        "template": template,
        "words": {"0": ["bad"], "1": ["good"], "2": ["so so"]},
    }
    assert given.predict_proba(TEXTS)[:, :2].argmax(axis=1).tolist() == numbers
    assert given.predict_proba(TEXTS).shape == (8, 3)


def test_dev_and_unlabelled_rows_are_used():
    def fitted(**given):
        return PromptClassifier(**FAST).fit(TEXTS, LABELS, **given)

    plain, doubted = fitted(), fitted(dev=(TEXTS, LABELS[::-1]))
    assert doubted.predict_proba(TEXTS).max() < plain.predict_proba(TEXTS).max()
    taught = fitted(unlabeled=TEXTS * 2)
    assert np.abs(taught.predict_proba(TEXTS) - plain.predict_proba(TEXTS)).max() > 1e-4


def test_many_classes_are_read_without_a_prompt():
    labels = [at % 20 for at in range(100)]
    texts = [f"{' '.join(chr(97 + label) * 4)} {at // 20}" for at, label in enumerate(labels)]
    classifier = PromptClassifier(**PLAIN).fit(texts, labels)
    assert classifier.explanation_["options"]["method"].endswith("prompt=false")
    assert classifier.explanation_["accuracy"] > 0.9


def test_more_rows_than_choose_the_prompt(family):
    texts, labels = [f"{text} {at}" for at, text in enumerate(TEXTS * 20)], LABELS * 20
    classifier = PromptClassifier(family("t5"), method="auto", **PLAIN).fit(texts, labels)
    assert (len(classifier.explanation_["tried"]), classifier.explanation_["held_out_rows"]) == (3, 160)
    assert classifier.score(texts, labels) > 0.9


GERMAN = ["Meine Karte ist immer noch nicht angekommen", "Warum wurde mir eine Gebühr berechnet?"]
INDONESIAN = ["Makanannya enak sekali dan pelayanannya ramah", "Saya sangat kecewa dengan produk ini"]
ENGLISH = [
    "Where is my card?",
    "ok",
    "The café was closed when we got there",
    "@bob_99 https://t.co/x1 😀😀",
    "ERR_0x41 /var/log/a.txt",
    "1234",
    "",
]


@pytest.mark.parametrize(
    ("texts", "share"), [(ENGLISH, 0), (GERMAN + INDONESIAN, 1), (["这个手机太糟糕了", *GERMAN, *ENGLISH], 0.3)]
)
def test_foreign_share(texts, share):
    assert foreign_share(texts) == pytest.approx(share)


@pytest.mark.parametrize(("texts", "readers"), [(GERMAN + INDONESIAN, 2), (GERMAN + TEXTS[-2:], 3)])
def test_other_languages_get_other_models_and_ngrams(texts, readers, family):
    first = PromptClassifier(**PLAIN).fit(texts, LABELS[:4])
    assert [reader.source.name for reader in first.predictor_.readers][:1] == [family("mpnet")]
    assert len(first.predictor_.readers) == readers
    assert first.explanation_["evidence"][-1]["evidence"] == "character n-grams"
    again = PromptClassifier(**first.explanation_["options"], **PLAIN).fit(texts, LABELS[:4])
    assert_allclose(again.predict_proba(texts), first.predict_proba(texts), atol=1e-3)


def test_a_fit_ends_with_its_accuracy_and_weakest_classes():
    recalls = {"a": 1.0, "b": 0.25, "c": None, "d": 0.5}
    found = {"arguments": "", "words_from": None, "accuracy": 0.7, "interval": [0.5, 0.8], "recalls": recalls}
    assert as_text(found).splitlines()[-1] == (
        "Cross-validated accuracy: 70% (90% interval: 50% to 80%). Weakest classes: 'b' (25% found), 'd' (50% found)."
    )


def test_a_pair_is_read_by_the_prompted_model_alone(family):
    classifier = PromptClassifier(**FAST).fit([(text, "it is") for text in TEXTS], LABELS)
    assert [reader.source.name for reader in classifier.predictor_.readers] == [family("t5")]
    assert len(classifier.explanation_["tried"]) == 4


def test_a_prediction_does_not_depend_on_its_neighbours(family):
    classifier = PromptClassifier(family("gpt2"), "{text} is {mask}", method="auto:encoders=none", **PLAIN)
    together = classifier.fit(TEXTS, LABELS).predict_proba([*TEXTS, "", "red " * 5000])
    assert_allclose(classifier.predict_proba(TEXTS[2:3]), together[2:3], atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"model": TINY}, {"steps": np.int64(2)}, {"train_layers": 0}, {"template": "{text} {mask} {mask}"}]
)
def test_a_model_or_a_training_option_asks_for_tuning(options, monkeypatch):
    monkeypatch.setattr("jaxprompt.strategies.tuning.Tuning.fit", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        PromptClassifier(**options | PLAIN).fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "auto", "steps": 3}, "tunes no weights. Leave out 'steps'"),
        ({"method": ["auto", "supcon"]}, "can only be used by itself"),
        ({"method": "auto:encoders=none,prompt=false"}, "leave no model"),
        ({"method": "auto:prompt=false", "template": "{text} {mask}"}, "prompt=false cannot be used with"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(**options).fit(TEXTS, LABELS)


def test_auto_needs_labels():
    with pytest.raises(JaxpromptError, match="needs labelled rows"):
        PromptClassifier(words=WORDS, method="auto").predict(TEXTS)
    with pytest.raises(JaxpromptError, match="needs labelled rows"):
        PromptClassifier(words=WORDS, method="auto").fit(unlabeled=TEXTS)


def test_backbones_that_have_moved_are_told_apart(run, shallow, family, tmp_path):
    t5, encoder = (shutil.copytree(own, tmp_path / name) for name, own in (("t5", family("t5")), ("encoder", shallow)))
    classifier = PromptClassifier(t5, method=f"auto:encoders={encoder}", **PLAIN).fit(TEXTS, LABELS)
    classifier.save(tmp_path / "model")
    shutil.rmtree(t5), shutil.rmtree(encoder)
    with pytest.raises(JaxpromptError, match="no longer there"):
        PromptClassifier.load(tmp_path / "model", backbone=shallow)
    with pytest.raises(JaxpromptError, match="none of the backbones"):
        PromptClassifier.load(tmp_path / "model", backbone=[shallow, family("t5"), TINY])
    data = write_csv(tmp_path / "test.csv", [["text", "label"], *zip(TEXTS, LABELS, strict=True)])
    moved = "--backbone", shallow, "--backbone", family("t5")
    assert json.loads(run("evaluate", *moved, data, "--model", tmp_path / "model", "--json")[1])["accuracy"] == 1


def test_a_template_without_a_mask_joins_columns():
    rows = [dict(zip(("subject", "body"), text.split(" ", 1), strict=True)) for text in TEXTS]
    joined = PromptClassifier(template="{subject} {body}", **PLAIN).fit(rows, LABELS)
    again = PromptClassifier(**joined.explanation_["options"], **PLAIN).fit(rows, LABELS)
    for found in (joined, again):
        assert_allclose(
            found.predict_proba(rows), PromptClassifier(**PLAIN).fit(TEXTS, LABELS).predict_proba(TEXTS), atol=1e-3
        )


@pytest.mark.real
def test_a_class_with_no_rows_is_learned_from_its_description(monkeypatch):
    monkeypatch.undo()
    words = {
        "late": "The parcel has not arrived yet",
        "broken": "The item arrived damaged",
        "refund": "The customer wants their money back",
        "password": "The customer cannot log in to their account",
    }
    rows = {
        "late": ["Where is my order?", "Still waiting for the delivery", "It has been two weeks and no package"],
        "broken": ["The screen came cracked", "My vase was in pieces", "The box was crushed and the lamp is bent"],
        "refund": ["Please return my payment", "I would like a refund", "Give me back what I paid"],
    }
    texts, labels = zip(*((text, label) for label, examples in rows.items() for text in examples), strict=True)
    classifier = PromptClassifier(words=words, **FAST).fit(texts, labels)
    new = ["I forgot my password and can't sign in", "Why is my login rejected?", "My delivery is overdue"]
    assert classifier.predict(new).tolist() == ["password", "password", "late"]
