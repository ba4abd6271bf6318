"""The rule of docs/architecture.md: imports point one way."""

import ast
from pathlib import Path

import fastdenoise

PACKAGE = Path(__file__).parents[1] / "fastdenoise"
# A part may import from itself and from those in later rows.
LAYERS = (
    ("__init__", "__main__"),
    ("cli",),
    ("recipes", "bench"),
    ("training",),
    ("data",),
    ("inference",),
    ("models", "images", "environment"),
    ("raw",),
    ("functional",),
    ("norm", "ohem", "noise", "conv"),
    ("_runtime",),
    ("backends", "devices"),
    ("_requests",),
    ("_native",),
    ("_checks", "_torch_internals", "_atomic", "_messages"),
)
ROW_OF = {part: row for row, parts in enumerate(LAYERS) for part in parts}


def parts_imported_by(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("fastdenoise.")}


def test_imports_point_one_way():
    upwards = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in PACKAGE.rglob("*.py")
        for part in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for other in parts_imported_by(path) - {part}
        if ROW_OF.get(other, 0) <= ROW_OF[part]
    ]
    assert not upwards


def test_the_triton_kernels_import_only_the_runtime_and_the_ops_types():
    paths = list((PACKAGE.parent / "triton_kernels").rglob("*.py"))
    assert paths
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    own = {module for module in modules if module.startswith("fastdenoise")}
    assert not [name for name in own if "._runtime." not in name and not name.endswith((".constants", ".layout"))]


def test_type_checkers_see_the_names_that_load_on_first_use():
    nodes = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
    declared = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert declared == set(fastdenoise.__all__)
    assert all(callable(getattr(fastdenoise, name)) for name in declared)
