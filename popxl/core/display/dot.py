"""The IR as Graphviz files. A node is a box with its op on top and a row for each result."""

import html
import os
import re
from collections.abc import Iterable
from pathlib import Path

from popxl.core.builtins import HOST_LOAD, REMOTE_LOAD
from popxl.core.display import listing
from popxl.core.ir import Body, Buffer, Kind, Mode, Node, Program, Value

CHECKS_VARIABLE = "POPART_DOT_CHECKS"

_SOURCE_COLOURS = {
    Kind.INPUT: "#d5f0d5",
    Kind.VARIABLE: "#fff0b8",
    Kind.SHARD: "#fff0b8",
    Kind.CONSTANT: "#f2f2f2",
    Kind.STREAM: "#e6dcf5",
}
_OP_COLOURS = {Mode.FRESH: "#e4e8ee", Mode.IN_PLACE: "#fad4d0", Mode.VIEW: "#d3e8fb"}
_SITE_COLOUR = "#ffdcb0"
_WRITES = 'color="#c62828" fontcolor="#c62828" penwidth=2 dir=both'
_VIEWS = 'color="#1565c0" fontcolor="#1565c0" style=dashed'
_TRANSFERS = 'color="#6a3fb0" penwidth=2'
_FOLLOWS = 'color="#999999" style=dotted arrowhead=open weight=0'


def checkpoint(program: Program, check: str) -> None:
    """If `check` is active, write `<check>_<graph number>.dot` for each graph that has nodes."""
    checks = {*program.options.dotChecks, *os.environ.get(CHECKS_VARIABLE, "").split(":")}
    if {name.upper() for name in checks if name}.isdisjoint({check.upper(), "ALL"}):
        return
    folder = Path(program.options.logDir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    stem = "".join(c if c.isprintable() and c not in "/\\" else "_" for c in check)
    for position, body in enumerate(program.bodies.values()):
        if body.nodes:
            path = folder / f"{stem}_{_file_number(body, position)}.dot"
            path.write_text(_Drawing(body).text(), encoding="utf-8")


def _file_number(body: Body, position: int) -> str:
    if numbered := re.search(r"_subgraph\((\d+)\)\Z", body.name):
        return numbered[1]
    # A graph that a transform made has no number of its own.
    return f"g{position}" if body.name else ""


class _Drawing:
    """The statements for one body. They use made-up ids, so users' names appear only in labels."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._statements: list[str] = []
        self._ids: dict[object, str] = {}
        for value in listing.sources(body):
            if value.kind is not Kind.STREAM:
                self._add_source(value)
        for node in body.nodes:
            self._add_node(node)
            self._add_edges(node)
        for position, value in enumerate(body.outputs):
            output = self._add_shape(position, _text(f"output {position}"), _filled(Kind.INPUT))
            self._add_edge(self._ids[value], output)

    def text(self) -> str:
        title = _text(self._body.name or "main graph")
        settings = [
            f'graph [label=<<b>{title}</b>> labelloc=t fontname="Helvetica" ranksep=0.3]',
            'node [fontname="Helvetica" fontsize=11 height=0.3]',
            'edge [fontname="Helvetica" fontsize=9 arrowsize=0.7]',
        ]
        return "digraph {\n" + "".join(f"  {s};\n" for s in settings + self._statements) + "}\n"

    def _add_shape(self, key: object, label: str, style: str) -> str:
        name = self._ids[key] = f"n{len(self._statements)}"
        self._statements.append(f"{name} [label=<{label}> {style}]")
        return name

    def _add_edge(self, tail: str, head: str, style: str = "") -> None:
        self._statements.append(f"{tail} -> {head} [{style}]")

    def _add_source(self, value: Value) -> None:
        role = listing.role_text(value)
        if value.kind is Kind.INPUT:
            role = role.replace("input", f"input {self._body.inputs.index(value)}")
        content = f"{listing.type_text(value)} {listing.content_text(value)}".rstrip()
        label = f"{_small([role])}<br/><b>{_text(value.name)}</b><br/>{_text(content)}"
        self._add_shape(value, label, _filled(value.kind))

    def _add_node(self, node: Node) -> None:
        attrs = (pair for pair in node.attrs.items() if not isinstance(pair[1], Value | Buffer))
        heading = [f"<b>{_text(node.name)}</b>", *(_text(body.name) for body in node.callees)]
        heading.append(_small([*listing.attribute_texts(attrs), listing.origin_text(node)]))
        colour = _SITE_COLOUR if node.callees else _OP_COLOURS[node.mode]
        rows = [f'<td bgcolor="{colour}">{"<br/>".join(heading)}</td>']
        rows += [
            f'<td port="r{i}">{_text(f"{value.name}: {listing.type_text(value)}")}</td>'
            for i, value in enumerate(node.outputs)
        ]
        cells = "".join(f"<tr>{row}</tr>" for row in rows)
        table = f'<table border="0" cellborder="1" cellspacing="0" cellpadding="3">{cells}</table>'
        name = self._add_shape(node, table, "shape=plain")
        for i, value in enumerate(node.outputs):
            self._ids[value] = f"{name}:r{i}" if len(node.outputs) > 1 else name

    def _add_edges(self, node: Node) -> None:
        name, written = self._ids[node], set(node.written)
        for position, value in enumerate(node.inputs):
            label = f" {position}" if len(node.inputs) > 1 else ""
            if value in written:
                style = f'label="{label} writes" {_WRITES}'
            elif node.mode is Mode.VIEW:
                style = f'label="{label} view" {_VIEWS}'
            else:
                style = f'label="{label}"'
            self._add_edge(self._ids[value], name, style)
        for attribute in node.attrs.values():
            if isinstance(attribute, Value | Buffer):
                self._add_transfer(node, attribute)
        producers = {value.producer for value in node.inputs}
        for earlier in node.after:
            if earlier not in producers:
                self._add_edge(self._ids[earlier], name, _FOLLOWS)

    def _add_transfer(self, node: Node, store: Value | Buffer) -> None:
        if isinstance(store, Value) and store not in self._ids:
            self._add_source(store)
        elif isinstance(store, Buffer) and store not in self._ids:
            content = f"{store.entries} x {listing.type_text(store)}"
            label = f"<b>{listing.buffer_text(store)}</b><br/>{content}"
            self._add_shape(store, label, f"{_filled(Kind.STREAM)} shape=cylinder")
        ends = (self._ids[store], self._ids[node])
        tail, head = ends if node.op in (HOST_LOAD, REMOTE_LOAD) else ends[::-1]
        self._add_edge(tail, head, _TRANSFERS)


def _filled(kind: Kind) -> str:
    return f'shape=box style="rounded,filled" fillcolor="{_SOURCE_COLOURS[kind]}"'


def _small(lines: Iterable[str]) -> str:
    return f'<font point-size="9" color="#555555">{"<br/>".join(map(_text, lines))}</font>'


def _text(text: str) -> str:
    # Graphviz expands backslash escapes even in HTML labels.
    return html.escape(listing.printable(text)).replace("\\", "\\\\")
