"""Write `reference/` from the docstrings of every public name, with a page for each package.

The packages are those of the wheel. A module's public names are its `__all__`, or else what it
defines, and for a package what it imports from those packages. Each object is described once,
under its shortest path.
"""

import enum
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from collections import defaultdict
from functools import cached_property
from pathlib import Path

DOCS = Path(__file__).parent
FOLDER = DOCS / "reference"
INTERNAL = {f"popxl.{part}" for part in ("core", "lowering", "runtime", "ssa", "targets", "xla")}
_LISTS = ("Args:", "Attributes:", "Raises:")

INDEX = """\
# Reference

Generated from the docstrings by `make docs`. The name of an op that ends in `_` returns an alias of
its operand: see [in-place ops and views](../mutation.md). Memory proportions, partials types and
dithering tune an IPU, and have no effect here.

| Package | For |
|---|---|
"""


def packages():
    """Return the names of the packages that are installed with popxl."""
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text(encoding="utf-8"))
    folders = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    return [Path(folder).name for folder in folders]


def public_modules(name):
    """Yield the module `name`, and then the public ones below it, shallow ones first."""
    queue = [name]
    for each in queue:
        module = importlib.import_module(each)
        yield module
        below = (info.name for info in pkgutil.iter_modules(getattr(module, "__path__", [])))
        paths = (f"{each}.{part}" for part in sorted(below) if not part.startswith("_"))
        queue += [path for path in paths if path not in INTERNAL]


def public_names(module, roots):
    """Return what `module` offers, by name, without its submodules."""
    source = inspect.getsource(module)

    def is_defined_here(name, item):
        if _has_docs(item) and hasattr(module, "__path__"):
            return item.__module__.partition(".")[0] in roots
        if _has_docs(item):
            return item.__module__ == module.__name__
        return re.search(rf"^{name}(: .*)? = ", source, re.M)

    names = getattr(module, "__all__", None) or [
        name
        for name, item in vars(module).items()
        if name[0] != "_" and is_defined_here(name, item)
    ]
    items = {name: getattr(module, name) for name in sorted(names, key=lambda n: (n.lower(), n))}
    return {
        name: item
        for name, item in items.items()
        if not (inspect.ismodule(item) or isinstance(item, typing.TypeVar))
    }


def _has_docs(item):
    is_class = inspect.isclass(item) and typing.get_origin(item) is None
    return is_class or (callable(item) and inspect.isfunction(inspect.unwrap(item)))


class _Text(str):
    __repr__ = str.__str__


def _signature(item, is_method=False):
    """Return the parameters without annotations, or nothing if users do not call `item`."""
    if inspect.isclass(item):
        constructor = inspect.getattr_static(item, "__init__")
        is_made = inspect.isfunction(constructor) and not issubclass(item, enum.Enum | Exception)
        return _signature(constructor, is_method=True).removeprefix("()") if is_made else ""
    parameters = []
    for parameter in list(inspect.signature(item).parameters.values())[is_method:]:
        default = parameter.default
        if " at 0x" in repr(default):
            default = _Text(getattr(default, "__name__", "..."))
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _as_markdown(docstring):
    """Turn the indented items of sections like `Args:` into lists. Other indents are code."""
    lines, section = [], None
    for line in inspect.cleandoc(docstring or "").splitlines():
        if line in _LISTS or line in ("Returns:", "Yields:"):
            lines, section = [*lines, f"*{line}*", ""], line
        elif not (section and line.startswith("    ")):
            lines, section = [*lines, line], None
        elif section in _LISTS and line[4] != " ":
            lines.append(re.sub(r"^    ([^:]+):", r"- `\1`:", line))
        else:
            lines.append(line.lstrip())
    return "\n".join(lines)


class Reference:
    """Collects the pages, and remembers under which path each object has been described."""

    def __init__(self, roots):
        self._roots, self._paths, self._listed, self._returned = roots, {}, set(), []
        self._sections = defaultdict(list)
        modules = [module for root in roots for module in public_modules(root)]
        for module in modules:
            self._add_module(module)
        for page, cls in self._returned:  # Describing one may add more.
            if id(cls) not in self._paths:
                self._paths[id(cls)] = cls.__name__
                entry = self._entry(page, cls.__name__, cls, is_returned=True)
                self._sections[page].append(f"## `{cls.__name__}`, a result\n\n{entry}")
        self._summaries = {m.__name__: (m.__doc__ or "").partition("\n")[0] for m in modules}

    def pages(self):
        """Return the text of each file of `reference/`, by its name."""
        pages = {f"{page}.md": "\n".join(parts) for page, parts in self._sections.items()}
        rows = (f"| [`{p}`]({p}.md) | {self._summaries[p]} |\n" for p in self._sections)
        return {"index.md": INDEX + "".join(rows), **pages}

    def _add_module(self, module):
        path, entries, values = module.__name__, [], []
        # A package that a function hides, as `autodiff` does, gets no page.
        is_package = hasattr(module, "__path__") and path not in self._paths.values()
        page = path if is_package else path.rpartition(".")[0]
        for name, item in public_names(module, self._roots).items():
            is_new = (name, id(item)) not in self._listed
            self._listed.add((name, id(item)))
            if not _has_docs(item):
                values += [f"`{name}`"] * is_new
            elif id(item) not in self._paths:
                self._paths[id(item)] = f"{path}.{name}"
                entries.append(f"### `{name}`\n\n{self._entry(page, f'{path}.{name}', item)}")
            elif is_package or is_new:
                entries.append(f"### `{name}`\n\nAnother name for `{self._paths[id(item)]}`.\n")
        if values:
            entries.insert(0, f"Constants and type aliases: {', '.join(values)}.\n")
        if entries or is_package:
            heading = f"{'#' if is_package else '##'} `{path}`\n\n{_as_markdown(module.__doc__)}\n"
            self._sections[page] += [heading, *entries]

    def _entry(self, page, path, item, is_returned=False):
        parts = [] if is_returned else [f"`{path}{_signature(item)}`"]
        parts.append(_as_markdown(item.__doc__))
        if not inspect.isclass(item):
            self._note_result(page, item)
        elif issubclass(item, enum.Enum):
            parts.append(f"Members: {', '.join(f'`{name}`' for name in item.__members__)}.")
        else:
            parts += self._members(page, item)
        return "\n\n".join(filter(None, parts)) + "\n"

    def _members(self, page, cls):
        """Yield the methods and properties, and name the public classes that give it more."""
        ours = [base for base in cls.__mro__ if self._is_ours(base)]
        public = [base for base in ours[1:] if "._" not in f"{base.__module__}.{base.__name__}"]
        if public:
            yield f"A subclass of `{public[0].__name__}`."
        members = {}
        for base in ours[: ours.index(public[0])] if public else ours:
            members = vars(base) | members
        for name, member in sorted(members.items()):
            function = getattr(member, "__func__", member)
            if name[0] == "_":
                continue
            if isinstance(member, property | cached_property):
                call = ""
            elif _has_docs(function):
                call = _signature(function, is_method=not isinstance(member, staticmethod))
                self._note_result(page, function)
            else:
                continue
            yield f"#### `{cls.__name__}.{name}{call}`\n\n{_as_markdown(function.__doc__)}".rstrip()

    def _note_result(self, page, function):
        result = getattr(function, "__annotations__", {}).get("return")
        if inspect.isclass(result) and self._is_ours(result) and result.__name__[0] != "_":
            self._returned.append((page, result))

    def _is_ours(self, cls):
        return cls.__module__.partition(".")[0] in self._roots


if __name__ == "__main__":
    pages = Reference(packages()).pages()
    FOLDER.mkdir(exist_ok=True)
    for stale in FOLDER.glob("*.md"):
        stale.unlink()
    for name, text in pages.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
