import re
import sys
import types
from pathlib import Path

import pytest
from conftest import LABELS, QUICK, TEXTS, TINY

ROOT = Path(__file__).parents[1]


def run_examples(page, monkeypatch, generative=None):
    """Runs a page's Python on the tiny backbone, and returns what it defined."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(
        code.replace('"FacebookAI/roberta-base"', repr(TINY)).replace('"google/flan-t5-base"', repr(generative)),
        vars(module),
    )
    return module


def test_the_readme(monkeypatch, tmp_path, tiny_defaults):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert run_examples("README.md", monkeypatch).clf.history_.losses
    assert (tmp_path / "model/jaxprompt.json").exists()


def test_the_generator(monkeypatch, tmp_path, family):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/generation.md", monkeypatch, family("t5")).gen.history_.losses
    assert (tmp_path / "generator/jaxprompt.json").exists()


def test_the_model_as_a_function(monkeypatch):
    example = run_examples("docs/functional.md", monkeypatch)
    assert example.gradients.keys() == example.params.keys()


def test_a_users_own_component(monkeypatch):
    classifier = run_examples("docs/architecture.md", monkeypatch).classifier.set_params(**QUICK, train_layers=1)
    assert classifier.fit(TEXTS, LABELS).score(TEXTS, LABELS) == 1


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(",", "") for heading in headings]
