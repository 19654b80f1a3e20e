"""Runs the examples in the README, the docs and the docstrings."""

import doctest
import importlib
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS, NOTEBOOKS = sorted(ROOT.glob("docs/**/*.md")), sorted(ROOT.glob("examples/*.ipynb"))
assert DOCS and NOTEBOOKS  # the README alone would keep the lists of cases from being empty
PAGES = [ROOT / "README.md", *DOCS]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("keras_pooling/**/*.py"))
    if re.search(r"^ *>>> ", path.read_text("utf-8"), re.MULTILINE)
]


def program(page):
    """A page's Python blocks as one program, each at its own line numbers."""
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n"))
        code += textwrap.dedent(block[1])
    return code


@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = program(page)
    if "KERAS_BACKEND" in code:  # Keras has fixed this process's backend
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(compile(code, page, "exec"), {"__name__": "__main__"})


def test_the_reference_is_what_the_docstrings_give():
    writer = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    for name in writer["PAGES"]:
        stored = (ROOT / "docs" / name).read_text("utf-8")
        assert stored == writer["page"](name), "run `make reference`"


def test_the_gallery_is_drawn_at_the_size_of_the_stored_one(tmp_path):
    from matplotlib.image import imread

    runpy.run_path(str(ROOT / "examples" / "gallery.py"))["main"](tmp_path / "gallery.png")
    drawn, stored = (imread(folder / "gallery.png") for folder in (tmp_path, ROOT / "docs"))
    assert drawn.shape == stored.shape and drawn.std() > 0.1


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


@pytest.mark.parametrize("path", [PAGES[0], *NOTEBOOKS], ids=lambda path: path.name)
def test_links_outside_the_site_lead_somewhere(path):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", path.read_text("utf-8"))
    assert targets or path in NOTEBOOKS  # a notebook need not have links
    assert [target for target in targets if not (path.parent / target).exists()] == []
