"""The rules of docs/architecture.md that `make lint` cannot check."""

import ast
import collections
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "python" / "commcheck"
MODULES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes(kind):
    return [
        (p, each) for p, tree in MODULES.items() for each in ast.walk(tree) if type(each) is kind
    ]


def test_packages_import_each_other_through_their_init():
    reaching_in = []
    for path, node in nodes(ast.ImportFrom):
        root, *parts = (node.module or "").split(".")
        own = path.relative_to(PACKAGE).parts[0]
        if root != "commcheck" or not parts or parts[0] in (own, "_native") or own == "__main__.py":
            continue
        if not PACKAGE.joinpath(*parts).is_dir():
            reaching_in.append(f"{path.relative_to(PACKAGE)}: {node.module}")
    assert reaching_in == []


def test_no_two_classes_share_a_name():
    counts = collections.Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_module_lies_loose_and_no_folder_is_a_heap():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    sizes = collections.Counter(path.parent for path in MODULES if path.name != "__init__.py")
    assert [folder for folder, size in sizes.items() if size > 16] == []
