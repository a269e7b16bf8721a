"""Rules for the shape of the source tree."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "jaxprompt").rglob("*.py")
}


def test_no_modules_import_each_other_in_a_circle():
    """Imports that are only for type checking count too. The top package's names load lazily."""
    graph = {
        module: {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in TREES else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, tree in TREES.items()
        if module != "jaxprompt"
    }
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_no_folder_has_more_than_20_files():
    assert max(Counter(path.parent for path in (ROOT / "jaxprompt").rglob("*.py")).values()) <= 20


def test_no_class_name_is_used_twice():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
