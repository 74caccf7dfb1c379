"""Small SSA functions over integer scalars, and an interpreter to hold passes against."""

from popxl import int32
from popxl.ssa.ir import BRANCH, CALL, LOOP, Builder, Temp, internal_op
from popxl.ssa.verify import verify


@internal_op
def add(a, b):
    return a + b


@internal_op
def mul(a, b):
    return a * b


@internal_op
def negate(a):
    return -a


class Writer(Builder):
    def op(self, op, *inputs):
        return self.emit(op, *inputs, out=inputs[0])

    def call(self, callee, *inputs):
        return self.emit_all(CALL, inputs, callee.results, {}, (callee,))

    def loop(self, body, count, *inputs):
        return self.emit_all(LOOP, inputs, body.results, {"count": count}, (body,))

    def branch(self, sides, threaded, *inputs):
        return self.emit_all(BRANCH, inputs, sides[0].results, {"threaded": threaded}, sides)


def function(write):
    """Turn `write(writer, *params)`, which returns the results, into a Function."""
    params = [Temp((), int32) for _ in range(write.__code__.co_argcount - 1)]
    writer = Writer()
    return writer.finish(write.__name__, params, list(write(writer, *params)))


def interpret(function, *arguments):
    known = dict(zip(function.params, arguments, strict=True))
    for step in function.steps:
        inputs = [known[temp] for temp in step.inputs]
        if step.op is BRANCH:
            outputs = interpret(step.functions[0 if inputs[0] else 1], *inputs[1:])
        elif step.functions:
            for _ in range(step.attrs.get("count", 1)):
                outputs = interpret(step.functions[0], *inputs)
                inputs[: len(outputs)] = outputs
        else:
            outputs = [step.op.compute(*inputs)]
        known.update(zip(step.outputs, outputs, strict=True))
    return [known[temp] for temp in function.results]


def after(run_pass, main):
    """Return what a pass makes of `main`, having checked that both give the same results."""
    arguments = [(2, 3, 5, 7)[: len(main.params)], (0, 11, 13, 17)[: len(main.params)]]
    expected = [interpret(main, *each) for each in arguments]
    result = run_pass(main)
    for version in (result, main):
        verify(version, run_pass.__name__)
        assert [interpret(version, *each) for each in arguments] == expected
    return result
