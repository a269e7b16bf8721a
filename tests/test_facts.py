import json

import numpy as np
import pytest
from conftest import write_csv

from jaxprompt import FactProbe, JaxpromptError
from jaxprompt.data.schema.facts import read_prompts

PLAIN = {"precision": "float32", "verbose": False}
TEMPLATES = ["[X] is [Y] .", "[Y] on [X]", "the {subject} and the {mask}"]
SUBJECTS = ["red box", "blue way", "it", "the office"]


def test_prompts_in_lamas_notation_and_from_files(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["relation", "template"], ["P1", "[X] is in [Y] ."], ["P2", "[Y] {of} [X]"]])
    assert read_prompts([path, {"P1": "{subject}: {mask}"}]) == {
        "P1": ["{subject} is in {mask}.", "{subject}: {mask}"],
        "P2": ["{mask} {{of}} {subject}"],
    }
    with pytest.raises(JaxpromptError, match=r"a.csv, row 2: .*needs \[X\]"):
        read_prompts(write_csv(path, [["relation", "template"], ["P1", "[X] is in it"]]))


@pytest.mark.parametrize("rule", ["top-k,top=1", "learned"])
def test_weights_find_the_prompt_that_knows_the_facts(rule, shallow, run, tmp_path):
    objects = FactProbe(shallow, TEMPLATES[1], **PLAIN).predict(SUBJECTS)
    rows = [["sub_label", "obj_label"], *zip(SUBJECTS, objects, strict=True), ["it", "not one word"]]
    path, templates = write_csv(tmp_path / "facts.csv", rows), [f"--template={own}" for own in TEMPLATES]
    fitting = "--kind", "probe", "--model", shallow, "--method", f"ensemble:rule={rule}", "--precision", "float32"
    assert run("fit", path, "--out", tmp_path / "model", *fitting, *templates)[0] == 0
    loaded = FactProbe.load(tmp_path / "model").set_params(**PLAIN)
    assert np.argmax(list(loaded.weights_[""].values())) == 1
    report = json.loads(run("evaluate", path, "--model", tmp_path / "model", "--json")[1])
    assert (report["n"], report["p_at_1"], report["left_out"]) == (4, 1, 1)
    assert "P@10" in run("evaluate", path, "--kind", "probe", "--model", shallow, templates[0])[1]
    first = json.loads(run("predict", path, "--model", tmp_path / "model", "--top-k", 2)[1].splitlines()[0])
    assert (first["prediction"], len(first["top"])) == (objects[0], 2)


def test_other_true_objects_do_not_count_against_a_fact(shallow, capsys):
    probe = FactProbe(shallow, {"a": TEMPLATES[0], "b": TEMPLATES[1]}, **PLAIN)
    probe.predict_file([{"subject": "it", "relation": "a"}], top_k=3)
    top = json.loads(capsys.readouterr().out)["top"]
    facts = [{"subject": "it", "relation": "a", "object": word} for word in top]
    assert probe.evaluate(facts[:2])["p_at_1"] == 1
    assert probe.evaluate(facts[::2], cutoffs=[1, 2])["per_relation"] == {"a": {"p_at_1": 0.5, "p_at_2": 1, "n": 2}}
    with pytest.raises(JaxpromptError, match="row 1: the relation 'c' has no template"):
        probe.predict([{"subject": "it", "relation": "c"}])
