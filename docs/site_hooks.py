"""MkDocs hooks: the README is the site's first page, and its table of pages is the menu."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
FROM_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}


def _as_a_page(name):
    return (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")


def on_config(config):
    """Make a section of the menu from each row of the README's table, and one for the reference."""
    table = _as_a_page("README.md").partition("## Documentation")[2]
    config.nav = [{"Home": "index.md"}]
    for topic, cell in re.findall(r"^\| (.+?) \| (.*\]\(.*) \|$", table, re.M):
        pages = re.findall(r"\]\(([^)#]+\.md)\)", cell)
        config.nav.append({topic: [page for page in pages if not page.startswith("reference/")]})
    packages = [path.stem for path in (ROOT / "docs" / "reference").glob("*.md")]
    listed = [{name: f"reference/{name}.md"} for name in sorted(packages) if name != "index"]
    config.nav.append({"Public names": ["reference/index.md", *listed]})


def on_files(files, config):
    """Add the pages that lie outside `docs/`."""
    for name, page in FROM_THE_ROOT.items():
        files.append(File.generated(config, page, content=_as_a_page(name)))


def on_page_markdown(markdown, page, **others):
    """The site holds no source files, so a link to one becomes its path."""

    def as_path(link):
        return link[0] if link[2].endswith(".md") else f"{link[1]} (`{link[2]}`)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)#]+)\)", as_path, markdown)
