"""What a described program means, in the most naive way. It shares no code with popxl.

A tensor is an array of addresses, so a view is just another array of the same addresses. The
replicas that have reached a statement run it together, each on its own memory.
"""

import numpy as np

# Whole numbers up to this are exact in float32, in whatever order 8 replicas add them.
LARGEST = 2**20

VIEWS = {
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x: x.T,
    "detach": lambda x: x,
    "slice": lambda x, axis, bounds: x[(slice(None),) * axis + (slice(*bounds),)],
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
}
FUNCTIONS = {
    **VIEWS,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "matmul": np.matmul,
    "negate": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "fmod": np.fmod,
    "abs": np.abs,
    "sum": np.sum,
    "greater": np.greater,
    "cast": lambda x, dtype: x,
    "accumulate": np.add,
    "copy_var_update": lambda t, x: x,
}
REDUCTIONS = {
    "add": lambda xs: xs.sum(0),
    "mean": lambda xs: np.trunc(xs.mean(0)),
    "mul": lambda xs: xs.prod(0),
    "min": lambda xs: xs.min(0),
    "max": lambda xs: xs.max(0),
    "and": lambda xs: xs.all(0),
    "or": lambda xs: xs.any(0),
    "square_add": lambda xs: (xs**2).sum(0),
}


class Inexact(Exception):
    """The numbers have grown too large to compare exactly."""


class Fault(Exception):
    """A run must fail. This is the first op that does, and the replicas on which it does."""

    def __init__(self, op, replicas):
        self.op, self.replicas = op, replicas


def members(groups, replica):
    return [r for r, group in enumerate(groups) if group == groups[replica]]


def rank(groups, replica):
    return members(groups, replica).index(replica)


def pieces(x, count):
    return np.append(x, np.zeros(-x.size % count)).reshape(count, -1)


def unsharded(shards, shape):
    return np.ravel(shards)[: int(np.prod(shape))].reshape(shape)


def writable(tensor, constants):
    addresses = tensor.ravel().tolist()
    return len(set(addresses)) == len(addresses) and constants.isdisjoint(addresses)


def collective(op, xs, me, reduction=None, axis=None, shape=None):
    """Return what the member of rank `me` gets, given the operands of all members."""
    match op:
        case "all_reduce":
            return REDUCTIONS[reduction](xs)
        case "reduce_scatter":
            return pieces(REDUCTIONS[reduction](xs), len(xs))[me]
        case "gather_concat":
            return np.concatenate(xs, axis)
        case "gather_new_axis":
            return np.stack(xs, axis)
        case "gather_shards":
            return unsharded(xs, shape)
        case "sharded_slice":
            return pieces(xs[me], len(xs))[me]
        case "replicated_slice":
            block = np.split(xs[me], len(xs), axis)[me]
            return block.squeeze(axis) if block.shape[axis] == 1 else block


class Interpreter:
    """`seen` collects the features that have really been executed."""

    def __init__(self, program):
        self.program, self.seen = program, set()
        self.everyone = list(range(program.replicas))
        self.memory, self.constants = [], set()
        self.homes = {variable: self.allocate(variable.held.shape) for variable in program.weights}
        self.host = {variable: variable.data for variable in program.weights}
        self.upload()

    def allocate(self, shape):
        first, count = len(self.memory), int(np.prod(shape))
        self.memory += [{} for _ in range(count)]
        return np.arange(first, first + count).reshape(shape)

    def read(self, tensor, replica):
        values = [self.memory[address][replica] for address in tensor.flat]
        return np.array(values, float).reshape(tensor.shape)

    def write(self, tensor, contents):
        for replica, content in contents.items():
            assert np.shape(content) == tensor.shape
            if np.any(np.abs(content) > LARGEST):
                raise Inexact
            for address, value in zip(tensor.flat, np.ravel(content), strict=True):
                self.memory[address][replica] = value
        return tensor

    def fresh(self, contents):
        return self.write(self.allocate(np.shape(next(iter(contents.values())))), contents)

    def contents(self, tensor, active):
        return {replica: self.read(tensor, replica) for replica in active}

    def copies(self, tensors, active):
        return [self.fresh(self.contents(tensor, active)) for tensor in tensors]

    def upload(self):
        for variable, home in self.homes.items():
            for r in self.everyone:
                data = self.host[variable][variable.groups[r]]
                if variable.shards:
                    data = pieces(data, variable.shards)[rank(variable.groups, r) % variable.shards]
                self.write(home, {r: data})

    def download(self):
        """Update the host copies, and return each variable with a row for each replica."""
        result = []
        for variable, home in self.homes.items():
            rows = [self.read(home, r) for r in self.everyone]
            if variable.shards:
                holders = [members(variable.groups, r)[: variable.shards] for r in self.everyone]
                rows = [unsharded([rows[r] for r in rs], variable.type.shape) for rs in holders]
            leaders = [variable.groups.index(group) for group in range(len(variable.data))]
            self.host[variable] = np.array([rows[r] for r in leaders])
            result.append(np.array(rows))
        return result

    def run(self, inputs):
        """Return, for each output stream and replica, the list of what was stored."""
        self.inputs = [[list(x[:, r]) for r in self.everyone] for x in inputs]
        self.outputs = [[[] for _ in self.everyone] for _ in self.program.outputs]
        variables = [self.homes[variable] for variable in self.program.variables]
        self.execute(self.program.graphs[-1], variables, self.everyone)
        return self.outputs

    def execute(self, graph, inputs, active):
        tensors = list(inputs)
        for op, operands, attrs in graph.statements:
            self.seen.add(op if len(active) == len(self.everyone) else f"{op} on some replicas")
            tensors += self.statement(op, [tensors[i] for i in operands], active, **attrs)
        return self.copies([tensors[i] for i in graph.outputs], active)

    def statement(self, op, tensors, active, **attrs):
        name, aliases = op.removesuffix("_"), op.endswith("_")
        if aliases and name in VIEWS:
            return [np.asarray(VIEWS[name](*tensors, **attrs))]
        if name in FUNCTIONS:
            operands = {r: [self.read(t, r) for t in tensors] for r in active}
            if name == "matmul" and any(
                (abs(a) @ abs(b) > LARGEST).any() for a, b in operands.values()
            ):
                raise Inexact
            results = {r: FUNCTIONS[name](*operands[r], **attrs) for r in active}
        elif "groups" in attrs:
            results = self.communicate(name, tensors[0], active, **attrs)
        elif name == "remote_load":
            entries = self.entries(op, tensors[-1], active, **attrs)
            results = {r: self.read(entries[r], r) for r in active}
        else:
            return getattr(self, op)(tensors, active, **attrs)
        if aliases and writable(tensors[0], self.constants):
            return [self.write(tensors[0], results)]
        if aliases:
            self.seen.add("write that works out of place")
        return [self.fresh(results)]

    def require(self, op, holds):
        if failing := [replica for replica, ok in holds.items() if not ok]:
            raise Fault(op, failing)

    def communicate(self, op, tensor, active, groups, **attrs):
        is_local = op in ("sharded_slice", "replicated_slice")
        if not is_local:
            self.require("replicated_", {r: set(members(groups, r)) <= set(active) for r in active})
        self.seen.add(attrs.get("reduction"))
        results = {}
        for r in active:
            xs = np.array([self.read(tensor, r if is_local else m) for m in members(groups, r)])
            results[r] = collective(op, xs, rank(groups, r), **attrs)
        return results

    def entries(self, op, offset, active, buffer):
        variables = self.program.buffers[buffer]
        offsets = {r: int(self.read(offset, r).item()) for r in active}
        self.require(op, {r: 0 <= offsets[r] < len(variables) for r in active})
        return {r: self.homes[variables[offsets[r]]] for r in active}

    def remote_store(self, tensors, active, buffer):
        for r, entry in self.entries("remote_store", tensors[1], active, buffer).items():
            self.write(entry, self.contents(tensors[0], [r]))
        return []

    def host_load(self, tensors, active, stream):
        self.require("host_load", {r: len(self.inputs[stream][r]) > 0 for r in active})
        return [self.fresh({r: self.inputs[stream][r].pop(0) for r in active})]

    def host_store(self, tensors, active, stream):
        stored = self.outputs[stream]
        self.require("host_store", {r: len(stored[r]) < self.program.transfers for r in active})
        for r in active:
            stored[r].append(self.read(tensors[0], r))
        return []

    def constant(self, tensors, active, data, dtype):
        tensor = self.fresh(dict.fromkeys(active, np.array(data)))
        self.constants.update(tensor.ravel().tolist())
        return [tensor]

    def init(self, tensors, active, type):
        return [self.fresh(dict.fromkeys(active, np.zeros(type.shape)))]

    def call(self, tensors, active, graph):
        inputs = self.copies(tensors, active)
        outputs = self.execute(graph, inputs, active)
        self.write_back(graph, inputs, tensors, active)
        return outputs

    def write_back(self, graph, inputs, tensors, active):
        for i in sorted(graph.by_ref):
            self.seen.add("by reference")
            self.write(tensors[i], self.contents(inputs[i], active))

    def repeat(self, tensors, active, graph, count):
        self.seen.add(f"repeat {count} times")
        carried, following, left = len(graph.outputs), self.copies(tensors, active), None
        for _ in range(count):
            left = self.copies(following, active)
            following[:carried] = self.execute(graph, left, active)
            for i in graph.by_ref:
                self.seen.add("carried by reference" if i < carried else "kept by reference")
                if i >= carried:
                    following[i] = left[i]
        if left is not None:
            self.write_back(graph, left, tensors, active)
        return self.copies(following[:carried], active)

    def repeat_while(self, tensors, active, graph, count):
        """`count` is only what the generator knows the iterations not to exceed."""
        carried, following = len(graph.outputs), self.copies(tensors, active)
        left, going = self.copies(tensors, active), active
        while going := [r for r in going if self.read(following[0], r)]:
            self.seen.add("all iterate" if going == active else "some have finished")
            for source, target in zip(following, left, strict=True):
                self.write(target, self.contents(source, going))
            outputs = self.execute(graph, left, going)
            for i, target in enumerate(following):
                if i < carried or i in graph.by_ref:
                    self.write(target, self.contents(outputs[i] if i < carried else left[i], going))
        self.write_back(graph, left, tensors, active)
        return following[:carried]

    def conditional(self, tensors, active, then, otherwise):
        outputs = [self.allocate(output.shape) for output in then.output_types]
        split = 1 + len(then.inputs)
        for graph, wanted, arguments in (
            (then, 1, tensors[1:split]),
            (otherwise, 0, tensors[split:]),
        ):
            if takers := [r for r in active if self.read(tensors[0], r).item() == wanted]:
                if graph.by_ref and takers != active:
                    self.seen.add("some write by reference")
                results = self.call(arguments, takers, graph)
                for output, result in zip(outputs, results, strict=True):
                    self.write(output, self.contents(result, takers))
        return outputs
