"""The rules that keep the source readable, and that the linters can't check."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
PACKAGES = [link.name for link in (ROOT / "src/rackbank").iterdir() if link.is_symlink()]
MODULES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
SAME_IDEA = {"Call", "Lease", "Offer"}
"""`Call` is an RPC in both state machines. The others are each a message in `scheduling`, and the
user's handle on the same thing in `clients`."""


def test_there_are_no_import_cycles():
    graph = grimp.build_graph("rackbank", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(MODULES)


def test_every_module_and_class_has_a_docstring():
    undocumented = [
        (path, getattr(node, "name", None))
        for path, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_public_classes_have_distinct_names():
    paths = defaultdict(list)
    for path, module in MODULES.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                paths[node.name].append(path)
    assert {name for name, where in paths.items() if len(where) > 1} == SAME_IDEA
