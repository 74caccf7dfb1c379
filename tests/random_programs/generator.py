"""Random descriptions of valid programs, some of whose runs must fail."""

import math
import random
from collections import Counter

import numpy as np

from tests.random_programs.description import Graph, Program, Type, Variable
from tests.random_programs.writer import DTYPES, SHAPES, Writer

DEEPEST = 3
FLAG, COUNTER = Type((), "bool"), Type((), "int32")
TERMS = [
    "add",
    "offset",
    "scale",
    "relu",
    "transpose",
    "slice",
    "concat",
    "matmul",
    "call",
    "loop",
    "loop",
]
COLLECTIVES = [
    "all_reduce",
    "all_reduce_",
    "reduce_scatter",
    "gather_concat",
    "gather_new_axis",
    "gather_shards",
    "sharded_slice",
    "replicated_slice",
]


def generate(seed, size, only_sums=False):
    """Return a program whose main graph takes `size` random steps, or sums over replicas."""
    rng = random.Random(seed)
    program = Program(rng.choice([1, 2, 4, 4, 4, 6, 8]))
    program.variables = [_variables(rng, program.replicas, 1)[0] for _ in range(rng.randint(1, 3))]
    program.buffers = [
        _variables(rng, program.replicas, rng.randint(1, 3)) for _ in range(rng.randint(1, 2))
    ]
    main = Graph("main", [variable.held for variable in program.variables])
    generator = _Generator(rng, main, program, depth=0, agreeing=None, careless=rng.random() < 0.3)
    generator.pool += [generator.load() for _ in range(2)]
    generator.steps(size, [generator.reduce_terms] if only_sums else None)
    generator.store_the_pool()
    program.graphs.append(main)

    program.transfers = max(_most_transfers(main).values())
    if program.transfers > 1 and generator.careless and rng.random() < 0.5:
        program.transfers -= 1
    leading = program.transfers, program.replicas
    program.runs = [
        [_data(rng, leading + type.shape).astype(type.dtype) for type in program.inputs]
        for _ in range(3)
    ]
    return program


def _data(rng, shape):
    return np.array([rng.randint(-4, 4) for _ in range(math.prod(shape))]).reshape(shape)


def _divisor(rng, number):
    return rng.choice([d for d in range(1, number + 1) if number % d == 0])


def _strided(rng, replicas):
    size = _divisor(rng, replicas)
    stride = _divisor(rng, replicas // size) if size > 1 else 1
    return tuple(r // (stride * size) * stride + r % stride for r in range(replicas))


def _grouping(rng, replicas):
    if rng.random() < 0.25:
        return (0,) * replicas
    groups = list(_strided(rng, replicas))
    if rng.random() < 0.5:
        rng.shuffle(groups)
    labels = list(dict.fromkeys(groups))
    return tuple(map(labels.index, groups))


def _variables(rng, replicas, count):
    type = Type(rng.choice(SHAPES), rng.choice(DTYPES))
    groups, shards = rng.choice([(0,) * replicas, _grouping(rng, replicas)]), None
    if replicas > 1 and type.shape and rng.random() < 0.25:
        groups = _strided(rng, replicas)
        shards = _divisor(rng, groups.count(0))
    shape = (max(groups) + 1, *type.shape)
    return [Variable(type, groups, _data(rng, shape), shards) for _ in range(count)]


def _most_transfers(graph):
    uses = Counter()
    for op, _, attrs in graph.statements:
        if "stream" in attrs:
            uses[op, attrs["stream"]] += 1
        elif op == "conditional":
            uses += _most_transfers(attrs["then"]) | _most_transfers(attrs["otherwise"])
        elif "graph" in attrs:
            for _ in range(attrs.get("count", 1)):
                uses += _most_transfers(attrs["graph"])
    return uses


class _Generator(Writer):
    """Fills one graph.

    Attributes:
        agreeing: Inside a branch, a grouping whose members all take it or all do not.
        careless: Whether the program may do what makes a run fail.
    """

    def __init__(self, rng, graph, program, depth, agreeing, careless):
        super().__init__(rng, graph)
        self.program, self.depth, self.agreeing, self.careless = program, depth, agreeing, careless

    def slips(self):
        return self.careless and self.chance(0.25)

    def kinds(self):
        kinds = [self.views, self.write, self.write, self.write, self.compute, self.communicate]
        kinds += [self.transfer, self.remote, self.reduce_terms]
        if self.depth < DEEPEST:
            kinds += [self.call, self.repeat, self.repeat_while, self.conditional, self.conditional]
        return kinds

    def steps(self, count, kinds=None):
        for _ in range(count):
            self.pool += [
                t for t in self.rng.choice(kinds or self.kinds())() if t.addresses.size <= 24
            ]

    def store_the_pool(self):
        for dtype in sorted({t.dtype for t in self.pool}):
            flat = [self.emit("reshape_", t, shape=(-1,)) for t in self.pool if t.dtype == dtype]
            self.store(self.emit("concat", *flat, axis=0))

    def views(self):
        views = [self.view(self.any())]
        while self.chance(0.6):
            views.append(self.view(views[-1]))
        return views

    def write(self):
        target = self.views()[-1] if self.chance(0.6) else self.any()
        op = self.rng.choice(["add_", "add_", "add_", "relu_", "accumulate_", "copy_var_update_"])
        if op in ("accumulate_", "copy_var_update_"):
            target = self.made_writable(target)
        return [self.emit(op, target, *([] if op == "relu_" else [self.fit(target.type)]))]

    def compute(self):
        t, op = self.any(), self.rng.choice(["add", "sub", "mul", "negate", "transpose"])
        if op in ("negate", "transpose"):
            return [self.emit(op, t)]
        other = self.fit(t.type)
        return [self.emit(op, t, self.small(other) if op == "mul" else other)]

    def grouping(self):
        if self.agreeing is None or self.slips():
            return _grouping(self.rng, self.program.replicas)
        return self.agreeing

    def communicate(self):
        t, groups, rng = self.any(), self.grouping(), self.rng
        size = groups.count(0)
        op = rng.choice(COLLECTIVES)
        attrs = {}
        if "reduce" in op:
            reduction = rng.choice(["add", "add", "mean", "mul", "min", "max", "square_add"])
            if reduction in ("mul", "square_add"):
                t = self.small(t)
            elif reduction == "mean" and t.dtype != "int32":
                t = self.emit("cast", t, dtype="int32")
            attrs = {"reduction": reduction}
        elif op == "gather_shards":
            length = rng.randint(1, 2)
            t = self.fit(Type((length,), t.dtype))
            attrs = {"shape": (1, rng.randint(1, length * size))}
        elif op == "replicated_slice":
            axis, shape = rng.choice(
                [(0, (size,)), (0, (2 * size,)), (1, (2, size)), (-2, (size, 2))]
            )
            t, attrs = self.fit(Type(shape, t.dtype)), {"axis": axis}
        elif op != "sharded_slice":
            op = op if t.shape else "gather_new_axis"
            axes = len(t.shape) + (op == "gather_new_axis")
            attrs = {"axis": rng.randrange(-axes, axes)}
        return [self.emit(op, t, groups=groups, **attrs)]

    def load(self):
        inputs = self.program.inputs
        if len(inputs) < 2 or self.chance(0.2):
            inputs.append(self.any_type())
        stream = self.rng.randrange(len(inputs))
        return self.emit_all("host_load", (), [inputs[stream]], stream=stream)[0]

    def store(self, t):
        outputs = self.program.outputs
        if t.type not in outputs:
            outputs.append(t.type)
        self.emit_all("host_store", [t], (), stream=outputs.index(t.type))

    def transfer(self):
        if self.chance(0.5):
            return [self.load()]
        reuses = self.program.outputs and self.chance(0.6)
        self.store(self.fit(self.rng.choice(self.program.outputs)) if reuses else self.any())
        return []

    def remote(self):
        buffer = self.rng.randrange(len(self.program.buffers))
        variables, results = self.program.buffers[buffer], []
        type = variables[0].held
        for _ in range(self.rng.randint(1, 3)):
            offset = self.offset(len(variables))
            if self.chance(0.5):
                self.emit_all("remote_store", [self.fit(type), offset], (), buffer=buffer)
            elif variables[0].shards is None and self.chance(0.4):
                target = self.made_writable(self.fit(type))
                results.append(self.emit("remote_load_", target, offset, buffer=buffer))
            else:
                results += self.emit_all("remote_load", [offset], [type], buffer=buffer)
        return results

    def offset(self, entries):
        type = Type(self.rng.choice([(), (1,)]), "int32")
        if self.chance(0.3):
            return self.constant(type, entries if self.slips() else self.rng.randrange(entries))
        if self.slips():
            return self.small(self.fit(type), entries + 1)
        return self.small(self.emit("abs", self.fit(type)), entries)

    def callee(self, inputs, fill, by_ref=(), agreeing=None):
        """Add a graph whose outputs are what `fill` returns, given the graph's generator."""
        graph = Graph("", list(inputs), set(by_ref))
        inner = _Generator(
            self.rng, graph, self.program, self.depth + 1, agreeing or self.agreeing, self.careless
        )
        outputs = fill(inner)
        graph.outputs, graph.output_types = [t.number for t in outputs], [t.type for t in outputs]
        graph.name = f"g{len(self.program.graphs)}"
        graph.agreeing = inner.agreeing
        self.program.graphs.append(graph)
        return graph

    def random_callee(self, outputs, agreeing=None, accept=lambda graph: True):
        """Return a new or an old graph, and its arguments. `outputs` maps input to output types."""
        agreeing = agreeing or self.agreeing
        old = [
            graph
            for graph in self.program.graphs
            if FLAG not in graph.inputs
            and accept(graph)
            and (agreeing in (None, graph.agreeing) or self.careless)
        ]
        if old and self.chance(0.3):
            graph = self.rng.choice(old)
            arguments = [self.fit(type) for type in graph.inputs]
        else:
            arguments = [
                self.views()[-1] if self.chance(0.3) else self.any()
                for _ in range(self.rng.randint(0 if self.chance(0.2) else 1, 3))
            ]
            types = [t.type for t in arguments]

            def fill(inner):
                inner.steps(self.rng.randint(1, 4 - self.depth))
                return [inner.fit(type) for type in outputs(types)]

            by_ref = [i for i in range(len(types)) if self.chance(0.5)]
            graph = self.callee(types, fill, by_ref, agreeing)
        return graph, self.passable(graph.by_ref, arguments)

    def passable(self, by_ref, arguments):
        for i, t in enumerate(arguments):
            # One tensor cannot be given twice if once by reference, but two views of it can.
            if by_ref and any(t.number == other.number for other in arguments[:i]):
                t = self.emit("detach_", t)
            arguments[i] = self.made_writable(t) if i in by_ref else t
        return arguments

    def site(self, op, graph, arguments, **attrs):
        return self.emit_all(op, arguments, graph.output_types, graph=graph, **attrs)

    def some_types(self):
        return [self.any_type() for _ in range(self.rng.randint(0, 2))]

    def call(self):
        return self.site("call", *self.random_callee(lambda inputs: self.some_types()))

    def repeat(self):
        graph, arguments = self.random_callee(
            lambda inputs: inputs[: self.rng.randint(0, len(inputs))],
            accept=lambda graph: graph.output_types == graph.inputs[: len(graph.outputs)],
        )
        return self.site("repeat", graph, arguments, count=self.rng.choice([0, 1, 2, 2, 3, 3]))

    def repeat_while(self):
        """Count down from at most 3, a number on which only some grouping's members agree."""
        turns, agreeing = self.small(self.fit(COUNTER), 4), tuple(range(self.program.replicas))
        turns = self.emit("abs", turns)
        if self.chance(0.6):
            agreeing = self.grouping()
            turns = self.emit("all_reduce", turns, groups=agreeing, reduction="max")
        arguments = [self.views()[-1] for _ in range(self.rng.randint(0, 3))]
        types = [t.type for t in arguments]
        by_ref = [i for i in range(len(types)) if self.chance(0.6)]

        def is_positive(generator, t):
            return generator.emit("greater", t, generator.constant(COUNTER, 0))

        def fill(inner):
            del inner.pool[:2]
            inner.pool.append(inner.emit("detach", inner.inputs[1]))
            inner.steps(self.rng.randint(1, 4 - self.depth))
            left = inner.emit("sub", inner.inputs[1], inner.constant(COUNTER, 1))
            carried = map(inner.fit, types[: self.rng.randint(0, len(types))])
            return [is_positive(inner, left), left, *carried]

        graph = self.callee([FLAG, COUNTER, *types], fill, [2 + i for i in by_ref], agreeing)
        operands = [is_positive(self, turns), turns, *self.passable(by_ref, arguments)]
        return self.site("repeat_while", graph, operands, count=3)[1:]

    def condition(self):
        """Return a condition, and a grouping within which it is known to agree."""
        t = self.emit("sum", self.load() if self.chance(0.5) else self.any())
        condition = self.emit("greater", t, self.constant(t.type))
        if self.chance(0.4):
            return condition, tuple(range(self.program.replicas))
        groups, reduction = self.grouping(), self.rng.choice(["and", "or"])
        return self.emit("all_reduce", condition, groups=groups, reduction=reduction), groups

    def conditional(self):
        (condition, agreeing), outputs = self.condition(), self.some_types()
        (then, first), (otherwise, second) = (
            self.random_callee(
                lambda inputs: outputs,
                agreeing=agreeing,
                accept=lambda graph: graph.output_types == outputs,
            )
            for _ in range(2)
        )
        operands = [condition, *first, *second]
        return self.emit_all("conditional", operands, outputs, then=then, otherwise=otherwise)

    def reduce_terms(self):
        """Sum over replicas what is, more or less, a gradient, and update something with it."""
        type = Type((self.rng.randint(1, 3), self.rng.randint(1, 3)), "float32")
        groups = self.agreeing or (0,) * self.program.replicas
        term = self.term(type, self.rng.randint(0, 3))
        op = self.rng.choice(["all_reduce", "all_reduce", "all_reduce_", "reduce_scatter"])

        def reduce(generator, t):
            return [generator.emit(op, t, groups=groups, reduction="add")]

        if self.chance(0.3):
            graph = self.callee([type], lambda inner: reduce(inner, inner.inputs[0]))
            (total,) = self.site("call", graph, [term])
        else:
            (total,) = reduce(self, term)
        return [self.emit("add_", self.fit(total.type), total) if self.chance(0.5) else total]

    def term(self, type, depth):
        """Return a matrix that is mostly linear in products. Now and then one is used elsewhere."""
        t = self.hidden_term(type, depth)
        if self.chance(0.1):
            self.pool.append(t)
        return t

    def hidden_term(self, type, depth):
        rng, (rows, columns) = self.rng, type.shape

        def term(*shape):
            return self.term(Type(shape or type.shape, type.dtype), depth - 1)

        def factor(*shape):
            return self.small(self.fit(Type(shape, type.dtype)))

        if depth <= 0:
            inner = rng.randint(1, 2)
            return self.emit("matmul", factor(rows, inner), factor(inner, columns))
        match rng.choice(TERMS):
            case "add":
                return self.emit(rng.choice(["add", "sub", "add_"]), term(), term())
            case "offset":
                return self.emit(
                    "add", term(), self.fit(Type(rng.choice([(), type.shape]), type.dtype))
                )
            case "scale":
                return self.emit("mul", term(), rng.choice([factor, self.shared])())
            case "relu":
                return self.emit(rng.choice(["relu", "negate"]), term())
            case "transpose":
                return self.emit(rng.choice(["transpose", "transpose_"]), term(columns, rows))
            case "slice":
                return self.emit("slice", term(rows + 1, columns), axis=0, bounds=(1, None, 1))
            case "concat" if rows > 1:
                rest = rng.choice([term, self.shared])(rows - 1, columns)
                return self.emit("concat", term(1, columns), rest, axis=0)
            case "matmul":
                return self.emit("matmul", term(rows, 2), self.shared(2, columns))
            case "call":
                arguments = [self.any(), self.any()]
                graph = self.callee(
                    [t.type for t in arguments], lambda g: [g.term(type, depth - 1)]
                )
                return self.site("call", graph, arguments)[0]
        return self.accumulation(type, depth)

    def shared(self, *shape):
        return self.constant(Type(shape, "float32"))

    def accumulation(self, type, depth):
        by_ref, other = self.chance(0.5), self.emit("detach_", self.any())
        if self.chance(0.5):
            (total,) = self.emit_all("init", (), [type], type=type)
        else:
            total = self.term(type, 0)

        def fill(inner):
            accumulator = inner.inputs[0]
            if inner.chance(0.8):
                del inner.pool[0]
            inner.pool.append(inner.load())
            op = self.rng.choice(["add_", "accumulate_"]) if by_ref else "add"
            result = inner.emit(op, accumulator, inner.term(type, depth - 1))
            return [] if by_ref else [result]

        graph = self.callee([type, other.type], fill, [0] * by_ref)
        results = self.site("repeat", graph, [total, other], count=self.rng.randint(1, 3))
        return total if by_ref else results[0]
