import collections
import os
import re
import runpy
import sys
from pathlib import Path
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


def test_the_op_reference_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs" / "op_reference.py"))["reference"]()
    assert (ROOT / "docs" / "ops.md").read_text(encoding="utf-8") == generated, "Run `make docs`."
