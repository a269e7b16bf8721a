import json
from itertools import product

import numpy as np
import pytest
from conftest import TINY, write_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

from jaxprompt import JaxpromptError, PromptClassifier, PromptGenerator
from jaxprompt.data import read
from jaxprompt.data.schema.targets import TextPairs
from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary
from jaxprompt.engine.network import Network
from jaxprompt.methods import GenPet
from jaxprompt.metrics.rouge import rouge

INPUTS = ["red red", "blue blue and the box", "red red on the way", "blue blue"]
TARGETS = ["It was bad", "good", "It was bad", "good"]
TEMPLATES = ["{text} is", "It was {text} and"]
ROWS = [{"text": text} for text in INPUTS]


@pytest.fixture(scope="module")
def make(family):
    def make(kind="t5", **options):
        return PromptGenerator(
            **{"model": family(kind), "precision": "float32", "verbose": False, "max_new_tokens": 6} | options
        )

    return make


def uncached(generator, prompt, texts):
    """The log-probability of each list of tokens after the prompt, from a pass over the whole sequence."""
    examples = [
        (prompt._replace(ids=prompt.ids + own[:-1], scored=tuple(enumerate(own, prompt.output_positions[0]))),)
        for own in texts
    ]
    return generator.run(examples, Network.text_log_probs)[:, 0]


def written(generator, decoding, ends=(), banned=(), seeds=None):
    problems = list(
        zip(
            *(
                template_encoder.openings(ROWS, decoding.most_tokens)
                for template_encoder in generator.template_encoders
            ),
            strict=True,
        )
    )
    vocabulary = new_vocabulary(generator.network, ends, banned)
    return problems, decode(generator.network, generator.prediction_params(), problems, decoding, vocabulary, seeds)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bart"])
def test_beams_with_a_cache_score_as_whole_passes_do(make, kind):
    generator = make(kind)._generator()
    config = generator.source.config
    generator.set_state(
        {"prompt.prefixes": np.random.default_rng(0).normal(size=(config.depth, 2, 3, config.key_width)).astype("f")},
        None,
    )
    problems, found = written(generator, Decoding(5, width=3), ends=range(0, 420, 9))
    assert kind == "bart" or len({len(own.tokens) for beams in found for own in beams}) > 1  # some end early
    for (prompt,), beams in list(zip(problems, found, strict=True))[:2]:
        assert len({tuple(own.tokens) for own in beams}) == 3
        assert_allclose(
            [own.log_probability for own in beams],
            uncached(generator, prompt, [own.tokens for own in beams]),
            atol=1e-3,
        )


def test_a_wide_beam_finds_the_best_text_and_greedy_the_best_next_token(make):
    generator, allowed = make()._generator(), [20, 30, 40]
    banned, every = set(range(420)) - set(allowed), list(map(list, product(allowed, repeat=3)))
    ((prompt,), *_), (beams, *_) = written(generator, Decoding(3, width=9), banned=banned)
    assert beams[0].tokens == every[uncached(generator, prompt, every).argmax()]
    _, ((greedy,), *_) = written(generator, Decoding(3), banned=banned)
    for length in range(3):
        options = [[*greedy.tokens[:length], token] for token in allowed]
        assert greedy.tokens[length] == allowed[uncached(generator, prompt, options).argmax()]


def test_templates_average_each_tokens_probabilities(make):
    generator = make(template=TEMPLATES)._generator()
    (prompts, *_), ((found,), *_) = written(generator, Decoding(3))
    sums = np.array([uncached(generator, prompt, [found.tokens[:n] for n in (1, 2, 3)]) for prompt in prompts])
    assert_allclose(found.log_probability, np.log(np.exp(np.diff(sums, prepend=0)).mean(axis=0)).sum(), atol=1e-3)


def test_samples_follow_the_row_and_the_seed(make):
    generator = make("gpt2", temperature=2.0, top_k=5, top_p=0.95, no_repeat=1)
    texts = generator.generate(INPUTS)
    assert generator.generate(INPUTS[::-1]) == texts[::-1]
    assert generator.set_params(seed=1).generate(INPUTS) != texts
    _, found = written(
        generator._generator(), Decoding(6, 1, 2.0, 5, 0.95, no_repeat=1), banned=range(6, 420), seeds=[1, 2, 3, 4]
    )
    assert all(sorted(own.tokens) == list(range(6)) for (own,) in found)


@pytest.fixture(scope="module")
def tuned(make):
    options = {"template": TEMPLATES, "steps": 120, "learning_rate": 1e-2, "train_layers": "all", "max_new_tokens": 8}
    return make("llama", **options).fit(INPUTS, TARGETS, dev=(INPUTS, TARGETS))


def test_a_tuned_generator_writes_its_targets_and_is_saved_whole(tuned, tmp_path):
    assert tuned.generate(INPUTS) == TARGETS
    assert tuned.history_.dev_loss < 0.1
    assert tuned.evaluate(INPUTS, TARGETS) == {"n": 4, "rouge1": 1, "rouge2": 0.5, "rougeL": 1}
    tuned.save(tmp_path)
    loaded = PromptGenerator.load(tmp_path)
    assert loaded.set_params(stop=" bad").generate(INPUTS) == ["It was", "good"] * 2
    assert loaded.set_params(stop=None, combine="rescore").generate(INPUTS) == TARGETS
    loaded.save(tmp_path, overwrite=True)
    assert (clone(loaded).max_new_tokens, PromptGenerator.load(tmp_path).combine) == (8, "rescore")
    with pytest.raises(JaxpromptError, match="is a generator, and not a classifier"):
        PromptClassifier.load(tmp_path)


def test_bartscore_is_a_mean_over_tokens_prompts_and_directions(make):
    generator = make("bart", template="{text}")
    text_generator, forward = generator._generator(), generator.score(INPUTS, TARGETS)
    ((prompt,),) = text_generator.template_encoders[0].answered(ROWS[:1], TARGETS[:1])
    assert [token for _, token in prompt.scored] == text_generator.tokenizer.backend.encode(TARGETS[0]).ids
    assert_allclose(
        forward[0], text_generator.run([(prompt,)], Network.text_log_probs)[0, 0] / len(prompt.scored), atol=1e-5
    )
    assert_allclose(
        generator.score(INPUTS, TARGETS, direction="both"), (forward + generator.score(TARGETS, INPUTS)) / 2, atol=1e-5
    )
    phrased = [generator.score(INPUTS, [f"{phrase}, {text}" for text in TARGETS]) for phrase in ("It", "the box")]
    assert_allclose(generator.score(INPUTS, TARGETS, phrases=["It", "the box"]), np.mean(phrased, axis=0), atol=1e-5)
    both = generator.score(INPUTS[:1] * 2, TARGETS[:2])
    assert_allclose(generator.score(INPUTS[:1], [TARGETS[:2]], references="max"), both.max(), atol=1e-5)


def test_a_prefix_is_all_that_is_trained(make):
    generator = make(method="prefix:hidden_width=8", steps=20, learning_rate=0.03).fit(INPUTS, TARGETS)
    assert list(generator.predictor_.trained_params) == ["prompt.prefixes"]
    assert generator.score(INPUTS, TARGETS).mean() > make().score(INPUTS, TARGETS).mean()


def test_genpets_student_has_one_template_and_more_texts(make, capsys):
    generator = make(method="genpet:drop=0", template=TEMPLATES, steps=2, verbose=True)
    assert len(generator.fit(INPUTS, TARGETS, unlabeled=["red", "blue", "box"]).predictor_.template_encoders) == 1
    assert "4 given texts and 6 written" in capsys.readouterr().err


def test_genpet_draws_by_the_softmax_of_the_scores_that_it_keeps():
    candidates = [{"a": -3.0, "b": -2.5}, {"c": -9.0}]
    first, second = GenPet(samples=4000, drop=0.34).draw_targets(candidates, np.random.default_rng(0))
    assert first.count("a") / 4000 == pytest.approx(0.377541, abs=0.02)
    assert second == []


def test_the_commands(run, tuned, family, tmp_path):
    data = write_csv(tmp_path / "pairs.csv", [["mr", "ref"], *zip(INPUTS, TARGETS, strict=True)])
    tuned.save(tmp_path / "m")
    for name in ("out.parquet", "out.csv", "out.csv"):
        assert run("generate", data, "--model", tmp_path / "m", "--out", tmp_path / name)[0] == 0
        assert [record.cells[-1] for record in read(tmp_path / name, expect=["ref"]).records()] == TARGETS
    lines = run("score", data, "--model", tmp_path / "m")[1].splitlines()
    assert_allclose([json.loads(line)["bartscore"] for line in lines], tuned.score(INPUTS, TARGETS), atol=1e-5)
    assert "ROUGE-1 1.0000" in run("evaluate", data, "--model", tmp_path / "m")[1]
    assert "is a generator" in run("predict", data, "--model", tmp_path / "m")[2]
    assert "--kind generator" in run("fit", data, "--beams", 2, "--out", tmp_path / "n")[2]
    assert (
        run(
            "fit",
            data,
            "--kind",
            "generator",
            "--model",
            family("t5"),
            "--steps",
            2,
            "--beams",
            2,
            "--out",
            tmp_path / "n",
        )[0]
        == 0
    )
    assert PromptGenerator.load(tmp_path / "n").beams == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": TINY}, "cannot write"),
        ({"method": "supcon"}, "has no method 'supcon'"),
        ({"method": "prefix"}, "needs labelled rows"),
        ({"words": {"a": "b"}}, "does not take words"),
        ({"template": "{text} {target}"}, "cannot have a field"),
        ({"template": "{mask} is {text}"}, "put {mask} last"),
        ({"beams": 2, "temperature": 1}, "not both"),
        ({"top_p": 0.5}, "Give a temperature"),
        ({"max_new_tokens": 5000}, "leaves no room"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises(JaxpromptError, match=message):
        make("gpt2", **options).generate(INPUTS)


def test_targets_are_checked_and_never_cut(make):
    for targets, message in (
        (["a", " "], "row 2: the target is missing"),
        (["a"], "2 rows but 1"),
        (["a", "red " * 9000], "row 2: the text .* does not fit"),
    ):
        with pytest.raises(JaxpromptError, match=message):
            make().score(["red", "blue"], targets)


def test_inputs_and_targets_are_found_by_their_usual_names():
    rows = [{"id": 1, "Source": ["One. ", "Two."], "title": "A title here", "target": ["a", "b"]}]
    (item,) = TextPairs(read(rows), ("text",), True, None, {}, {})
    assert (item.fields, item.label) == ({"text": "One. Two."}, ("a", "b"))
    (item,) = TextPairs(read(rows), ("text",), True, None, {"target": "title"}, {})
    assert item.label == ("A title here",)


STORY, BRIEF = "a long story about the box", "the box"


@pytest.mark.parametrize(
    ("row", "remembered", "expected"),
    [
        ({"Source": "CNN", "Article": STORY, "Summary": BRIEF}, {}, (STORY, BRIEF)),
        ({"prompt": STORY, "completion": BRIEF, "source": "web"}, {}, (STORY, BRIEF)),
        ({"instruction": STORY, "input": "", "output": BRIEF}, {}, (STORY, BRIEF)),
        ({"doc_id": "a1", "date": "2020-01-01", "mr": STORY, "ref": BRIEF}, {}, (STORY, BRIEF)),
        ({"input": "cat", "output": BRIEF}, {"text": "text", "target": "target"}, ("cat", BRIEF)),
        ({"english": "cat", "french": "chat"}, {"text": "english", "target": "french"}, ("cat", "chat")),
        (("cat", BRIEF), {}, ("cat", BRIEF)),
    ],
)
def test_the_same_input_is_read_with_and_without_targets(row, remembered, expected):
    (item,) = TextPairs(read([row]), ("text",), True, None, {}, remembered)
    (alone,) = TextPairs(read([row]), ("text",), False, None, {}, remembered)
    assert (item.fields["text"], *item.label) == expected
    assert alone.fields == item.fields


@pytest.mark.parametrize(
    "row",
    [
        {"doc_id": "a1", "text": STORY},
        {"english": "cat", "french": "chat"},
        {"instruction": STORY, "input": STORY, "output": BRIEF},
    ],
)
def test_unclear_columns_are_refused(row):
    with pytest.raises(JaxpromptError, match="--columns"):
        TextPairs(read([row]), ("text",), True, None, {}, {})


@settings(max_examples=50, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from("abc"), min_size=1, max_size=9)] * 2)
def test_rouge_l_is_from_the_longest_common_subsequence(first, second):
    table = np.zeros((len(first) + 1, len(second) + 1))
    for i, j in product(range(len(first)), range(len(second))):
        table[i + 1, j + 1] = table[i, j] + 1 if first[i] == second[j] else max(table[i, j + 1], table[i + 1, j])
    assert rouge(" ".join(first), [" ".join(second)])["rougeL"] == pytest.approx(
        2 * table[-1, -1] / len(first + second)
    )


def test_rouge_takes_the_best_reference_and_any_script():
    assert rouge("The cat sat.", ["a dog", "the cat ran off"]) == pytest.approx(
        {"rouge1": 4 / 7, "rouge2": 0.4, "rougeL": 4 / 7}
    )
    assert rouge("猫が", ["猫は"])["rouge1"] == 0.5
    assert rouge("किताब", ["कातिब"])["rouge1"] == 0
    assert rouge("", ["a"]) == {"rouge1": 0, "rouge2": 0, "rougeL": 0}
