import json
import re

import jax
import numpy as np
import pytest
from conftest import QUICK, write_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from seqeval.metrics import f1_score
from sklearn.base import clone

from jaxprompt import EntityTagger, EntityTyper, JaxpromptError, RelationExtractor, sweep
from jaxprompt import functional as F
from jaxprompt.data import read
from jaxprompt.data.io.annotated_files import tag_spans
from jaxprompt.data.schema.mentions import Mentions
from jaxprompt.data.schema.tagged import Entity, Tagged
from jaxprompt.engine.trees import answer_log_probs
from jaxprompt.metrics import scores as metrics
from jaxprompt.metrics.spans import span_metrics
from jaxprompt.options import Options
from jaxprompt.predictors.span_tagger import Passage, SpanTagger
from jaxprompt.predictors.text_generator import Pairs
from jaxprompt.prompts.class_names import sub_prompt_words
from jaxprompt.strategies import generation

TOKENS = ["Today", "Ada", "King", "left", "Rome", "."]
PIECES = {"subject": "Rome", "object": "Ada King", "before": "Today", "first": "# Ada King #", "between": "left"}
PIECES |= {"second": "@ Rome @", "after": "."}
RELATIONS = ["Cause-Effect(e1,e2)", "Other"] * 4
MARKED = [
    f"{start} <e1>{word}</e1> on the <e2>box</e2>" for start in ("a", "it", "so", "") for word in ("red red", "blue")
]
CONLL = "-DOCSTART- O\n\nred\tB-colour\nred\tI-colour\nbox\tO\n\t\nthe O\nblue B-sky\n"


def pieces(source, **given):
    (item,) = Mentions("relation", read(source, annotated=True), None, labelled=True, **given)
    return {name: text.strip() for name, text in item.fields.items()}, item.label


@pytest.mark.parametrize(
    "row",
    [
        {"token": TOKENS, "h": {"name": "Rome", "pos": [4, 5]}, "t": {"name": "Ada King", "pos": [1, 3]}},
        {"id": "1", "token": TOKENS, "subj_start": 4, "subj_end": 4, "obj_start": 1, "obj_end": 2, "subj_type": "CITY"},
        {"text": "Today <e2>Ada King</e2> left <e1>Rome</e1>."},
        {"sentence": "Today [E2] Ada King [/E2] left [E1] Rome [/E1]."},
        {"text": "Today Ada King left Rome.", "subject": "Rome", "object": "Ada King"},
        {"Text": "Today Ada King left Rome.", "Subject start": "20", "Subject end": 24.0, "tail": [6, 14]},
    ],
)
def test_every_layout_of_a_relation(row, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([row | {"relation": "left"}]))
    assert pieces(path) == (PIECES, "left")


def test_semevals_own_layout(tmp_path):
    (path := tmp_path / "a.txt").write_text(
        '1\t"Today <e2>Ada King</e2> left <e1>Rome</e1>."\r\nleft\r\nComment: x\r\n\r\n'
    )
    assert pieces(path) == (PIECES, "left")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"token": TOKENS, "h": {"pos": [4, 9]}, "t": {"pos": [1, 3]}}, "from 4 to 9 is not within its 6 tokens"),
        ({"token": TOKENS, "h": {"pos": [2, 4]}, "t": {"pos": [1, 3]}}, "overlaps"),
        ({"text": "<e1>a</e1> <e2>b"}, "object must be marked once"),
        ({"text": "a b a", "subject": "a", "object": "b"}, "in the text 2 times"),
        ({"text": "a b"}, "subject is not given"),
    ],
)
def test_a_bad_relation_names_its_row(row, message, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps([row | {"relation": "r"}]))
    with pytest.raises(JaxpromptError, match=f"a.jsonl, row 1: .*{message}"):
        pieces(path)


def test_conll_as_sentences_and_as_mentions(tmp_path):
    (path := tmp_path / "a.txt").write_text(CONLL)
    table = read(path, annotated=True)
    assert [item.label for item in Tagged(table, labelled=True)] == [((0, 7, "colour"),), ((4, 8, "sky"),)]
    found = [(item.fields["entity"], item.label) for item in Mentions("typing", table, None, labelled=True)]
    assert found == [("red red", "colour"), ("blue", "sky")]
    for line, message in (("lost\n", "1 columns"), ("a Q-sky\n", "tag 'Q-sky' is unknown")):
        path.write_text(CONLL + line)
        with pytest.raises(JaxpromptError, match=f"a.txt, row 9: .*{message}"):
            Tagged(read(path, annotated=True), labelled=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(*[st.sampled_from(["O", "B-a", "I-a", "B-b", "I-b"])] * 2), min_size=1), min_size=1))
def test_f1_agrees_with_seqeval(sentences):
    gold, guess = ([[pair[side] for pair in own] for own in sentences] for side in (0, 1))
    pairs = ([[Entity(*span) for span in tag_spans(tags)] for tags in both] for both in zip(gold, guess, strict=True))
    assert span_metrics(pairs)["f1"] == pytest.approx(f1_score(gold, guess, zero_division=0))


def test_micro_f1_leaves_out_no_relation():
    assert metrics.score("micro_f1", [0, 0, 1, 2, -1], [0, 1, 1, 0, 0], ["no_relation", "a", "b"]) == pytest.approx(0.4)


def test_the_formulas():
    logits, words = np.array([[[1, 0, 9], [0.5, 1.5, 0], [0, 2, 9]]] * 2), [[0, 0, 0], [0, 1, 1], [1, 2, 1]]
    assert_allclose(F.ptr_scores(logits, words)[0], [1.5, 4.5, 2])
    assert_allclose(F.ptr_loss(logits, words, [1, -1], where=[True, False]), [0.425392, 0], atol=2e-6)
    assert np.isnan(F.ptr_loss(logits, words, [1, 3])[1])
    assert_allclose(F.structured_loss([[[1, 0], [0, 1], [1, 0.5]]], [[[0, 2], [0, 1], [1, 1]]]), [0.932906], atol=2e-6)
    assert np.isfinite(jax.grad(lambda x: F.structured_loss(x, x).sum())(np.zeros((1, 3, 2)))).all()


def test_tacreds_names_get_distinct_sub_prompts():
    names = ["per:title", "per:city_of_birth", "per:city_of_death", "org:members", "org:top_members/employees"]
    assert len({tuple(sub_prompt_words(name)) for name in names}) == len(names)
    assert {len(sub_prompt_words(name)) for name in names} == {5}


@pytest.mark.parametrize("method", [None, "ptr", ["knowprompt:type_words=false", "retrieval"], "finetune"])
def test_relations_are_learned_and_saved(method, shallow, tmp_path):
    words = {RELATIONS[0]: "a is on the way", "Other": "it was in to box"} if method == "ptr" else None
    model = RelationExtractor(**QUICK | {"model": shallow, "method": method, "words": words, "max_length": 96})
    model.fit(MARKED, RELATIONS, dev=([*MARKED, MARKED[0]], [*RELATIONS, "unseen"])).save(tmp_path / "model")
    loaded = RelationExtractor.load(tmp_path / "model")
    assert loaded.evaluate(MARKED, RELATIONS)["f1"] == 1
    assert clone(loaded)._options().template == model._options().template

    long = "far " * 300 + "near <e1>red</e1> " + "middle " * 300 + "<e2>box</e2> close" + " away" * 300
    (report,) = loaded.inspect([long])
    assert "near @ red @" in report["prompt"]
    assert "# box # close" in report["prompt"]
    assert report["truncated"].keys() == {"before", "between", "after"}


def test_typing_on_the_command_line(run, shallow, tmp_path):
    (path := tmp_path / "a.conll").write_text(CONLL + "\n" + CONLL)
    model = "--model", tmp_path / "model"
    tuning = "--model", shallow, "--steps", 30, "--learning-rate", 3e-3, "--method", "retrieval"
    assert run("fit", path, "--kind", "typing", "--out", model[1], *tuning)[0] == 0
    assert json.loads(run("evaluate", path, *model, "--json")[1])["f1"] == 1
    marked = write_csv(tmp_path / "new.csv", [["text"], ["the <e>blue</e>"]])
    assert json.loads(run("predict", marked, *model)[1])["prediction"] == "sky"
    assert len(run("store", *model)[1].splitlines()) == 4
    with pytest.raises(JaxpromptError, match="Open it with EntityTyper"):
        RelationExtractor.load(model[1])
    with pytest.raises(JaxpromptError, match="'typing' is not supported"):
        EntityTyper(method="ptr").fit(path)


def test_relations_in_a_sweep(shallow, tmp_path):
    rows = [{"text": text, "relation": label} for text, label in zip(MARKED, RELATIONS, strict=True)]
    test = [*rows, rows[0] | {"relation": "unseen"}]
    task = {"kind": "relation", "train": rows, "dev": test, "test": test}
    config = {"model": shallow, "steps": 30, "learning_rate": 3e-3, "split_seeds": [1], "method": "finetune"}
    (line,) = sweep.run(config | {"tasks": {"own": task}}, tmp_path, verbose=False).to_dict("records")
    assert (line["metric"], line["test_score"]) == ("micro_f1", pytest.approx(0.8))


@pytest.mark.parametrize("name", ["bart", "t5", "gpt2"])
def test_a_tree_of_answers_scores_as_each_alone(name, family, monkeypatch):
    monkeypatch.setattr("jaxprompt.engine.trees._NODES", 16)
    generator = generation.new_generator(Options(family(name), precision="float32"))
    template_encoder, rows = generator.template_encoders[0], [{"text": "red box"}, {"text": "it is on the way"}]
    texts = [f"{start} is {end}" for start in ("red", "red box", "the blue way") for end in ("a", "a box", "not")]
    answers = [(*ids, template_encoder.ends[0]) for ids in template_encoder.encode_targets(texts)]
    found = answer_log_probs(
        generator.network, generator.prediction_params(), template_encoder.openings(rows, 20), [answers] * 2
    )
    alone = generator.log_probs(Pairs([row for row in rows for _ in texts], texts * 2))[0, :, 0]
    gaps = alone.reshape(2, -1) - found  # a decoder's opening token is scored there, and given here
    assert_allclose(gaps, gaps[:, :1] * np.full_like(gaps, name != "gpt2"), atol=2e-4)


def test_a_tagger_gives_character_offsets(run, family, tmp_path, monkeypatch):
    def knowing(predictor, inputs, answers, progress):
        known = {"red red is a colour": 0, "red is a sky": -1, "red box is a sky": -0.5, "blue is a sky": 0}
        texts = [map(str.strip, map(predictor.tokenizer.decode, own)) for own in answers]
        return [np.array([known.get(text, -2 if text.endswith("not") else -9) for text in own]) for own in texts]

    (path := tmp_path / "a.txt").write_text(CONLL)
    tagger = EntityTagger(**QUICK | {"model": family("bart"), "steps": 10, "train_layers": 1}).fit(path)
    assert tagger.history_.losses[-1] < tagger.history_.losses[0]
    assert all(own["text"] in "the blue" for own in tagger.predict(["the blue"])[0])
    monkeypatch.setattr(SpanTagger, "answer_scores", knowing)
    tagger.save(tmp_path / "model")
    assert tagger.score([["the", "blue"]], [["O", "B-sky"]]) == 1
    assert tagger.predict([""]) == [[]]
    assert json.loads(run("evaluate", path, "--model", tmp_path / "model", "--json")[1])["f1"] == 1
    (raw := tmp_path / "new.txt").write_text("red red box\n")
    (entity,) = json.loads(run("predict", raw, "--model", tmp_path / "model")[1])["prediction"]
    assert entity | {"probability": 1} == {"start": 0, "end": 7, "label": "colour", "text": "red red", "probability": 1}
    assert "not for --kind ner" in run("predict", raw, "--model", tmp_path / "model", "--top-k", 2)[2]

    text = "a b . " * 40 + "blue"
    words = [(at, at + 1) for at in range(0, 240, 2)] + [(240, 244)]
    rows, targets = tagger.predictor_.pairs([Passage(text, words)], [[Entity(240, 244, "sky")]])
    assert "blue is a sky" in targets
    assert len(rows[0]["text"].split()) == 70 and text.startswith(rows[0]["text"])


def test_no_entity_is_lost_at_a_windows_edge(family):
    text = "We flew to St. Louis " + "and on " * 70 + "home ."
    tagger = EntityTagger(family("bart"), steps=1, verbose=False).fit([text], [[(11, 20, "place")]])
    predictor, words = tagger.predictor_, [match.span() for match in re.finditer(r"\w+|\S", text)]
    spans = [span for window in predictor._windows(Passage(text, words)) for _, span in predictor._spans(window)]
    assert spans == [(start, end) for at, (start, _) in enumerate(words) for _, end in words[at : at + 8]]
    assert (
        predictor.pairs([Passage(text, words)], [[Entity(11, 20, "place")]]).targets.count("St. Louis is a place") == 1
    )
