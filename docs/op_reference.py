"""Write `ops.md` from the docstrings of the ops."""

import inspect
from pathlib import Path

from popxl import ops

INTRODUCTION = """\
# Op reference

Generated from the docstrings by `make docs`. A name that ends in `_` returns an alias of its
operand: see [in-place ops and views](mutation.md). Memory proportions, partials types and dithering
tune an IPU, and have no effect here.
"""


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def _entries(namespace):
    for name, function in sorted(vars(namespace).items()):
        if inspect.isfunction(function) and not name.startswith("_"):
            if name == function.__name__:
                text = _as_markdown(inspect.getdoc(function))
                yield f"### `{name}{_signature(function)}`\n\n{text}\n"
            else:
                yield f"### `{name}`\n\nAnother name for `{function.__name__}`.\n"


def _as_markdown(docstring):
    """Turn the indented items of sections like `Args:` into lists."""
    lines = docstring.splitlines()
    return "\n".join(
        f"- {line[4:]}" if line.startswith("    ") and line[4] != " " else line for line in lines
    )


def reference():
    """Return the text of the page."""
    sections = {
        "Ops": ops,
        "Collectives": ops.collectives,
        "Variable updates": ops.var_updates,
    }
    parts = [INTRODUCTION]
    for title, namespace in sections.items():
        parts += [f"## {title}\n\nIn `{namespace.__name__}`.\n", *_entries(namespace)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(reference(), encoding="utf-8")
