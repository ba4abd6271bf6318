"""Runs each code block of the README and the manual by itself, in a directory that holds only a copy of examples/."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.recipes.conftest import one_thread as one_thread

ROOT = Path(__file__).parents[1]
PAGES = {page: MarkdownIt().parse(page.read_text()) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def this_environment(install):
    """`.ci/run` has made a venv as the README does, and the tests are running in it."""
    assert install["python"] == (ROOT / ".python-version").read_text().strip()
    assert install["extra"] in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return f"ln -s {shlex.quote(sys.prefix)} .venv"


# All that differs from what a reader would paste. docs/testing.md lists these too.
CHANGES = {
    r"(--minutes |minutes=)[\d.]+": r"\g<1>0.001",
    r'python(?P<python>[\d.]+) -m venv \.venv && \.venv/bin/pip install "\.\[(?P<extra>\w+)\]"': this_environment,
    r"\bpytest -n auto$": r"\g<0> --help",
    r"\bfastdenoise bench$": r"\g<0> norm --match 2×32×16×16 --seconds 0",
}


def run_python(code):
    Path("block.py").write_text(code)
    runpy.run_path("block.py", run_name="__main__")


def run_shell(code):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}  # keeps torchrun on the loopback
    subprocess.run(["bash", "-euo", "pipefail", "-c", code], env=environment, check=True, timeout=600)


RUNNERS = {"python": run_python, "sh": run_shell}


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(token, id=f"{page.name}:{token.map[0] + 1}")
        for page, tokens in PAGES.items()
        for token in tokens
        if token.type == "fence"
    ],
)
def test_the_block_runs(block, tmp_path, monkeypatch):
    assert block.info in RUNNERS, "a fenced block is code that runs; indent a formula or a listing instead"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    code = block.content
    for pattern, replacement in CHANGES.items():
        code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
    RUNNERS[block.info](code)


def anchors_of(page):
    tokens = PAGES[page]
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    parts = [part for token in PAGES[page] for part in token.children or ()]
    return [link for part in parts if (link := part.attrGet("href") or part.attrGet("src")) and "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert {ROOT / link for link in links_of(readme)} >= set(manual)
