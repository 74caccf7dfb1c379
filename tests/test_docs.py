import collections
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples_in(page)), encoding="utf-8")

    printed = collections.defaultdict(str)

    def print_by_line(*values, **options):
        capsys.readouterr()
        print(*values, **options)
        printed[sys._getframe(1).f_lineno] += capsys.readouterr().out

    with mock.patch.dict(os.environ):
        runpy.run_path(str(script), {"print": print_by_line}, "__main__")

    for number, line in enumerate(script.read_text(encoding="utf-8").splitlines(), 1):
        if promise := re.fullmatch(r"print\(.*\)  # (.*)", line):
            assert promise[1] in printed[number], line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "reference.py")))


def test_the_reference_is_up_to_date(generator):
    written = {path.name: path.read_text(encoding="utf-8") for path in generator.FOLDER.iterdir()}
    assert written == generator.Reference(generator.packages()).pages(), "Run `make docs`."


def test_the_reference_finds_new_names_by_itself(generator, tmp_path, monkeypatch):
    sources = {
        "__init__.py": "from novel._hidden import Tool\n__all__ = ['Tool']",
        "_hidden.py": "class Tool:\n  def use(self, times=2):\n    'Use it.'\ndef secret(): pass",
        "inner/__init__.py": "'Inside.'",
        "inner/leaf.py": "from os.path import join\nLIMIT = 3\ndef grow(x):\n  'Grow it.'",
    }
    (tmp_path / "novel" / "inner").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / "novel" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    pages = generator.Reference(["novel"]).pages()
    assert "[`novel.inner`](novel.inner.md) | Inside." in pages["index.md"]
    assert "`Tool.use(times=2)`\n\nUse it." in pages["novel.md"]
    assert "`novel.inner.leaf.grow(x)`\n\nGrow it." in pages["novel.inner.md"]
    assert re.findall("LIMIT|secret|join", "".join(pages.values())) == ["LIMIT"]
