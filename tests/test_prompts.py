import numpy as np
import pytest
from conftest import TEMPLATE, TINY
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprompt import JaxpromptError, prompts
from jaxprompt.engine.prediction import batches
from jaxprompt.models import locate
from jaxprompt.prompts.encoding import Prompt, TemplateEncoder, shorten
from jaxprompt.prompts.template import parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import build_verbalizer

TOKENIZER = Tokenizer(locate(TINY))
quick = settings(max_examples=60, deadline=None, derandomize=True)


def fill(template, max_length=256, **row):
    parsed = parse_template(template)
    return TemplateEncoder(parsed, TOKENIZER, max_length).examples([row], [[1] * parsed.masks])[0][0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{a} It was {mask}.", "A man sleeps. It was<mask>."),
        ("{mask}: {a}", "<mask>: A man sleeps."),
        ("{a|drop_last}? {mask}, {b|lower_first}", "A man sleeps?<mask>, he Is awake?!"),
        ("{b | drop_punctuation | lower | upper_first} {mask} {MASK}", "He is awake<mask><mask>"),
        ("{{{a|tokens:1}}}{sep}{mask}", "{A}</s></s><mask>"),
    ],
)
def test_templates(template, expected):
    prompt = fill(template, a="  A man sleeps. ", b="He Is awake?!")
    assert TOKENIZER.decode(prompt.ids) == f"<s>{expected}</s>"
    assert prompt.output_positions == [at for at, token in enumerate(prompt.ids) if token == TOKENIZER.mask]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} It was {mask", "unmatched"),
        ("It was {mask}.", "no field"),
        ("{} {mask}", "no name"),
        ("{text|lower_frist} {mask}", "Did you mean 'lower_first'"),
        ("{text} {mask|lower}", "takes no filter"),
        (["{text} {mask}"], "one string"),
    ],
)
def test_bad_templates(template, message):
    with pytest.raises(JaxpromptError, match=message):
        parse_template(template)


@quick
@given(
    st.lists(
        st.sampled_from(["<mask>", "</s>", "<s>", "<pad>", "{mask}", "{text}", "{", " ", "NA"]) | st.text(max_size=4),
        max_size=8,
    )
)
def test_a_rows_text_stays_text(parts):
    text = "".join(parts)
    prompt = fill(TEMPLATE, text=text)
    assert [token for token in prompt.ids if token < 5] == [0, TOKENIZER.mask, 2]
    assert TOKENIZER.decode(prompt.ids) == f"<s>{text.strip()} It was<mask>.</s>"


@quick
@given(st.integers(0, 80), st.integers(0, 80), st.integers(12, 60))
def test_truncation_spares_the_template(first, second, max_length):
    template = "{a} It was {mask}. {b} No"
    prompt = fill(template, max_length, a="~" * first, b="^" * second)
    whole = fill(template, a="~" * first, b="^" * second)
    assert len(prompt.ids) == min(max_length, len(whole.ids))
    assert TOKENIZER.decode(prompt.ids).translate(dict.fromkeys(b"~^ ")) == "<s>Itwas<mask>.No</s>"


def test_the_longest_field_is_cut_first():
    assert list(map(len, shorten([[1] * 50, [2] * 3, [3] * 20], 23))) == [10, 3, 10]


def test_a_template_with_no_room_is_refused():
    with pytest.raises(JaxpromptError, match="leaves no room"):
        fill(TEMPLATE, 6, text="a")


def test_half_a_surrogate_pair_is_read():
    assert fill(TEMPLATE, text="a\ud83d") == fill(TEMPLATE, text="a?")


def test_words_of_one_length_need_no_normaliser():
    verbalizer = build_verbalizer([{"a": ["great", "good", "great"], "b": ["bad"]}], TOKENIZER)
    assert verbalizer.passes == ((1,),)
    assert verbalizer.weights[0].tolist() == [[0.5, 0], [0.5, 0], [0, 1]]
    assert not verbalizer.needs_vocabulary


def test_words_fill_several_masks():
    verbalizer = build_verbalizer([{"a": ["great"], "b": ["No good"]}], TOKENIZER, masks=2)
    assert TOKENIZER.decode(verbalizer.word_ids.tolist()) == " great No good"
    assert verbalizer.weights.tolist() == [[[0.5, 0], [0, 0.5], [0, 0]], [[0.5, 0], [0, 0], [0, 0.5]]]
    with pytest.raises(JaxpromptError, match="has 2 masks"):
        build_verbalizer([{"a": ["great"], "b": ["It was bad"]}], TOKENIZER, masks=2)


def test_colliding_classes_are_named():
    with pytest.raises(JaxpromptError, match="'joy' and 'love' collide"):
        build_verbalizer([{"anger": ["bad"], "joy": ["good"], "love": ["great", " good"]}], TOKENIZER)


def test_word_ids_refuses_a_long_word():
    with pytest.raises(JaxpromptError, match="'splendid' is more than one token"):
        prompts.word_ids(TINY, ["bad", "splendid"])


@quick
@given(st.lists(st.integers(2, 40) | st.integers(2, 500), min_size=1, max_size=60), st.integers(1, 3))
def test_packing_keeps_every_prompt_whole_and_apart(lengths, passes):
    examples = [
        tuple(Prompt([1000 * number + nth] * (length + nth), [1]) for nth in range(passes))
        for number, length in enumerate(lengths, 1)
    ]
    seen = []
    for tokens, slots, indices, *_ in batches(examples, 768):
        read_ids = np.take_along_axis(tokens.ids, tokens.output_positions, 1).ravel()
        read_positions = np.take_along_axis(tokens.positions, tokens.output_positions, 1).ravel()
        for index, own_slots in zip(indices[indices >= 0], slots, strict=False):
            seen.append(index)
            assert read_ids[own_slots].tolist() == [prompt.ids[0] for prompt in examples[index]]
            assert set(read_positions[own_slots]) == {1}
            for nth, prompt in enumerate(examples[index]):
                own = tokens.sequences == index * passes + nth + 1
                assert own.any(axis=1).sum() == 1
                assert tokens.ids[own].tolist() == prompt.ids
                assert tokens.positions[own].tolist() == list(range(len(prompt.ids)))
    assert sorted(seen) == list(range(len(examples)))


@pytest.mark.parametrize(("shortest", "longest"), [(8, 60), (33, 33), (130, 512), (270, 270), (5, 512)])
def test_packing_wastes_little(shortest, longest):
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 500)
    packed = list(batches([(Prompt([7] * length, [1]),) for length in lengths], 768))
    assert lengths.sum() > 0.82 * sum(batch.tokens.ids.size for batch in packed)
    assert len({tuple(array.shape for array in (*batch.tokens, batch.slots)) for batch in packed}) <= 2
