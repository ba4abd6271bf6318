"""Each private torch name has a fallback. `FASTDENOISE_PRIVATE_TORCH_API=0 pytest` runs the whole suite on those."""

import ast
import re
from pathlib import Path

import pytest

from tests.support.processes import run_python

PACKAGE = Path(__file__).parents[2] / "fastdenoise"


def test_private_torch_names_stand_in_one_file():
    sources = {path: ast.unparse(ast.parse(path.read_text())) for path in PACKAGE.rglob("*.py")}
    private_name = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _")
    assert [path.name for path, source in sources.items() if private_name.search(source)] == []


@pytest.mark.private_torch_api
def test_the_runtime_tests_pass_on_the_fallbacks():
    files = [f"tests/runtime/test_{name}.py" for name in ("repeated_calls", "checkpointing", "pickles", "compiling")]
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, FASTDENOISE_PRIVATE_TORCH_API="0")
