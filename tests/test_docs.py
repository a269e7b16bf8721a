import re
import shlex
import sys
import types
from dataclasses import fields
from pathlib import Path

import pytest
import tyro

import jaxprompt
from jaxprompt.cli.commands import COMMANDS
from jaxprompt.engine.training import recipe
from jaxprompt.methods.core import composition, registry
from jaxprompt.options import Options

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


def commands(page):
    lines = blocks(page, "sh").replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxprompt ")]


@pytest.fixture
def clone(monkeypatch, tmp_path, tiny_defaults):
    """A folder with the examples, where fits are short."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    short = recipe.RECIPES["short"]
    monkeypatch.setitem(recipe.RECIPES, "short", lambda *sizes, **given: short(*sizes, **given | {"steps": 2}))
    return tmp_path


# The exported script's example needs PyTorch, and test_saving.py runs it.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "saved-models.md"])
def test_python_examples_run(page, clone, monkeypatch, shallow, family):
    code, module = blocks(page, "python"), types.ModuleType("example")
    tiny = {
        "FacebookAI/roberta-base": shallow,
        "google/flan-t5-base": family("t5"),
        "facebook/bart-base": family("bart"),
    }
    for name, folder in tiny.items():
        code = code.replace(f'"{name}"', repr(folder))
    monkeypatch.setitem(sys.modules, "example", module)
    try:
        exec(code, vars(module))
    finally:
        registry.REGISTERED.clear()
    assert all((clone / folder / "jaxprompt.json").exists() for folder in re.findall(r'save\("(.*?)"', code))


def test_the_readmes_commands_run(clone, run):
    assert [run(*command)[0] for command in commands("README.md") if command[0] != "sweep"] == [0, 0, 0]
    assert (clone / "predictions.xlsx").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_parse(page):
    for name, *arguments in commands(page):
        command = tyro.cli(COMMANDS[name], args=arguments)
        assert getattr(command, "imports", ()) or composition.compose(getattr(command, "method", None)).framing


def test_the_reference_is_whole():
    estimators = [getattr(jaxprompt, name) for name in jaxprompt.KINDS.values()]
    public = {name for own in estimators for name in dir(own) if not re.match("_|set_.*_request|get_metadata", name)}
    public -= {field.name for field in fields(jaxprompt.PromptGenerator)} - {field.name for field in fields(Options)}
    for page, names in (
        ("api.md", public | set(jaxprompt.__all__)),
        ("functional.md", jaxprompt.functional.__all__),
        ("methods.md", registry.BUILT_IN),
    ):
        assert [name for name in names if not re.search(rf"`{name}[`(]", PAGES[page])] == []


def test_a_built_in_methods_name_is_not_given_away():
    with pytest.raises(jaxprompt.JaxpromptError, match="'supcon' already"):
        registry.register(type("Mine", (jaxprompt.methods.SupCon,), {}))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(",", "") for heading in headings]
