"""An arithmetic program as plain data, and its listing."""

from typing import NamedTuple

SOURCES = ("input", "variable", "constant")


class Statement(NamedTuple):
    """Defines the tensor `name`. The op is a source, a row of `OPERATIONS`, or has a body.

    A body knows the first operand as `parameter`, may read all that is defined before it, and gives
    its last tensor. `call` runs it once, and `repeat` runs it `count` times on its own result.
    `gradient` differentiates it. What is passed back is the second operand, or else the result.
    `conditional` runs it where the second operand is true, and elsewhere runs `otherwise`, which
    gives the parameter if it is empty.

    An update, or a site that is `by_ref`, overwrites its first operand. If that is still needed,
    or may not be written, it overwrites a copy. So a name never changes its value.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    op: str
    operands: tuple[str, ...]
    attrs: dict
    body: tuple["Statement", ...] = ()
    otherwise: tuple["Statement", ...] = ()

    @property
    def parameter(self):
        return f"{self.name}_in"

    def with_bodies(self, change):
        return self._replace(body=change(self.body), otherwise=change(self.otherwise))

    def lines(self):
        arguments = [*self.operands, *(f"{key}={value!r}" for key, value in self.attrs.items())]
        yield f"{self.name}: {self.dtype}{list(self.shape)} = {self.op}({', '.join(arguments)})"
        for statement in self.body:
            yield from (f"    {line}" for line in statement.lines())
        if self.otherwise:
            yield "otherwise"
            for statement in self.otherwise:
                yield from (f"    {line}" for line in statement.lines())


class Output(NamedTuple):
    """A tensor that the host sees. Each `route` makes another kernel read it, and loses no bits."""

    name: str
    route: str = "plain"  # Or "negated", "transposed", or "state": read back as a variable.


class Program(NamedTuple):
    replicas: int
    devices: int
    statements: tuple[Statement, ...]
    outputs: tuple[Output, ...]

    def __str__(self):
        lines = [line for statement in self.statements for line in statement.lines()]
        lines += [f"output {name}, {route}" for name, route in self.outputs]
        return "\n".join([f"{self.replicas} replica(s) on {self.devices} device(s)", *lines])


def walk(statements):
    for statement in statements:
        yield from walk(statement.body + statement.otherwise)
        yield statement


def names_read(statements):
    """Return the name of each operand, in order and as often as it is read."""
    return [name for statement in walk(statements) for name in statement.operands]
