"""The IR as text, for people to read."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from popxl import dtypes
from popxl.core.ir import Body, Buffer, Kind, Mode, Node, Program, Slot, Value
from popxl.core.op import Forward, Op, Spec

_LONGEST_ATTRIBUTE = 60
_LARGEST_SHOWN_CONSTANT = 4
_COMMENT_COLUMN = 90


def list_program(program: Program) -> str:
    """Return the remote buffers and then every graph, the main one first."""
    header = [f"ir: replicas={program.replicas}, host_transfers={program.main.transfers}"]
    header += [f"  {buffer_text(b)}: {b.entries} x {type_text(b)}" for b in program.buffers]
    return "\n".join([_lines(header), *map(list_body, program.bodies.values())])


def list_body(body: Body) -> str:
    """Return one line for each input, source, node and the outputs, in the order of a run."""
    rows = [(_declaration(value), "") for value in sources(body)]
    rows += [(_statement(node), _comment(node)) for node in body.nodes]
    if body.outputs:
        rows.append((f"return {_names(body.outputs)}", ""))
    width = max((len(text) for text, _ in rows if len(text) <= _COMMENT_COLUMN), default=0)
    lines = [f"  {text:{width}}  # {note}" if note else f"  {text}" for text, note in rows]
    heading = f"graph {body.name or 'main'}:"
    if body.is_root and body.name:
        heading = f"entry point {body.name} (host_transfers={body.transfers}):"
    return _lines([heading, *lines])


def sources(body: Body) -> list[Value]:
    """Return the values that no node produces, the inputs first."""
    others = (v for v in body.values.values() if v.kind not in (Kind.INPUT, Kind.RESULT))
    return [*body.inputs, *body.borrowed(), *others]


def printable(text: str) -> str:
    """Return `text` with escapes for line breaks and other control characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def type_text(typed: Value | Spec | Buffer) -> str:
    """Return a type like `float32[2, 3]`, or `float32[3] of [2, 3]` for a shard."""
    whole = f" of {list(typed.meta_shape)}" if typed.meta_shape else ""
    return f"{typed.dtype.name}{list(typed.shape)}{whole}"


def buffer_text(buffer: Buffer) -> str:
    """Return the name of a remote buffer."""
    return f"remote_buffer_{buffer.id}"


def role_text(value: Value) -> str:
    """Return what kind of source `value` is."""
    return "input by ref" if value.by_ref else value.kind.name.lower()


def content_text(value: Value) -> str:
    """Return the content of a small constant, or where a variable lives. Else nothing."""
    weight = value.body.program.weights.get(value)
    if weight is not None and isinstance(weight.location, Slot):
        return f"in {buffer_text(weight.location.buffer)}[{weight.location.offset}]"
    if weight is not None and isinstance(weight.location, Value) and weight.location is not value:
        return f"in {weight.location.name}"
    if value.kind is Kind.CONSTANT and value.nelms <= _LARGEST_SHOWN_CONSTANT:
        assert value.data is not None
        elements = ", ".join(map(str, value.data.view(value.dtype._native).flat))
        return f"= [{elements}]" if value.shape else f"= {elements}"
    return ""


def origin_text(node: Node) -> str:
    """Return the file name and line that made `node`, and its tag if that is not the default."""
    file, line, _, tag = node.origin
    notes = [f"{os.path.basename(file)}:{line}"]
    notes += [f"ipu {tag.ipu}"] if tag.ipu else []
    notes += ["io tiles"] if tag.tile_set == "io" else []
    return ", ".join(notes)


def attribute_texts(attrs: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yield `name=value` for the attributes that say more than the tensors' types do."""
    by_name = dict(attrs)
    if isinstance(forward := by_name.get("forward"), Forward):
        yield from attribute_texts(forward.attrs)
        return
    for name, value in by_name.items():
        if value is not None and not _holds_only_types(value):
            text = _attribute_text(value)
            fits = len(text) <= _LONGEST_ATTRIBUTE or isinstance(value, Value)
            yield f"{name}={text if fits else text[: _LONGEST_ATTRIBUTE - 3] + '...'}"


def _holds_only_types(value: object) -> bool:
    if isinstance(value, Spec):
        return True
    return isinstance(value, tuple) and all(isinstance(item, Spec) for item in value)


def _attribute_text(value: object) -> str:
    if isinstance(value, Value | dtypes.dtype | Op):
        return value.name
    return buffer_text(value) if isinstance(value, Buffer) else repr(value)


def _declaration(value: Value) -> str:
    return f"{role_text(value)} {value.name}: {type_text(value)} {content_text(value)}".rstrip()


def _statement(node: Node) -> str:
    arguments = [callee.name for callee in node.callees] + [value.name for value in node.inputs]
    call = f"{node.name}({', '.join([*arguments, *attribute_texts(node.attrs.items())])})"
    results = ", ".join(f"{value.name}: {type_text(value)}" for value in node.outputs)
    return f"{results} = {call}" if results else call


def _comment(node: Node) -> str:
    notes = [origin_text(node)]
    notes += [f"writes {_names(node.written)}"] if node.written else []
    notes += ["view"] if node.mode is Mode.VIEW else []
    return ", ".join(notes)


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def _lines(lines: Iterable[str]) -> str:
    return "".join(printable(line) + "\n" for line in lines)
