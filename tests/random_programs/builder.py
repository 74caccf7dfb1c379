"""Making the Ir of a described program, through the public API."""

import numpy as np

import popxl
from popxl import ops
from popxl.ops import collectives, var_updates


class Built:
    """An Ir, with its streams and variables in the order of the description."""

    def __init__(self, program):
        self.ir = popxl.Ir(program.replicas)
        self.ir.num_host_transfers = program.transfers
        self.graphs, self.weights = {}, []
        *callees, main = program.graphs
        with self.ir.main_graph, popxl.in_sequence():
            self.inputs = [popxl.h2d_stream(*spec(type)) for type in program.inputs]
            self.outputs = [popxl.d2h_stream(*spec(type)) for type in program.outputs]
            variables = [self.variable(variable) for variable in program.variables]
            self.buffers = [self.buffer(entries) for entries in program.buffers]
            for graph in callees:
                self.graphs[graph] = self.ir.create_empty_graph(graph.name)
                with self.graphs[graph]:
                    inputs = [
                        popxl.graph_input(*spec(type), by_ref=i in graph.by_ref)
                        for i, type in enumerate(graph.inputs)
                    ]
                    for output in self.body(graph, inputs):
                        popxl.graph_output(output)
            self.body(main, variables)

    def grouping(self, groups):
        return self.ir.replica_grouping_from_assignments(list(groups))

    def arguments(self, variable):
        data = variable.data if len(variable.data) > 1 else variable.data[0, ...]
        return {
            "data": data.astype(variable.type.dtype),
            "replica_grouping": self.grouping(variable.groups),
            "retrieval_mode": "all_replicas",
        }

    def variable(self, variable):
        if variable.shards is None:
            self.weights.append(popxl.variable(**self.arguments(variable)))
            return self.weights[-1]
        handle, shard = popxl.replica_sharded_variable(
            shard_over=variable.shards, **self.arguments(variable)
        )
        self.weights.append(handle)
        return plain(shard)

    def buffer(self, entries):
        first, arguments = entries[0], self.arguments(entries[0])
        shape, dtype = spec(first.type)
        if first.shards is None:
            buffer, make = popxl.remote_buffer(shape, dtype, len(entries)), popxl.remote_variable
        else:
            make = popxl.remote_replica_sharded_variable
            buffer = popxl.replica_sharded_buffer(
                arguments["data"].shape,
                dtype,
                self.grouping(first.groups),
                first.shards,
                len(entries),
            )
        for offset, entry in enumerate(entries):
            self.weights.append(make(remote_buffer=buffer, offset=offset, **self.arguments(entry)))
        return buffer

    def body(self, graph, inputs):
        tensors = list(inputs)
        for op, operands, attrs in graph.statements:
            results = self.statement(op, [tensors[i] for i in operands], **attrs)
            tensors += [results] if isinstance(results, popxl.Tensor) else results or ()
        return [tensors[i] for i in graph.outputs]

    def statement(self, op, ts, **attrs):
        if "groups" in attrs:
            return plain(collective(op, ts[0], self.grouping(attrs.pop("groups")), **attrs))
        match op:
            case "constant":
                return popxl.constant(np.array(attrs["data"], attrs["dtype"]))
            case "init":
                return ops.init(*spec(attrs["type"]))
            case "cast":
                return ops.cast(ts[0], getattr(popxl, attrs["dtype"]))
            case "slice" | "slice_":
                return getattr(ops, op)(ts[0], *attrs["bounds"], attrs["axis"])
            case "concat" | "concat_":
                return getattr(ops, op)(ts, **attrs)
            case "accumulate_" | "copy_var_update_":
                return getattr(var_updates, op)(*ts)
            case "host_load":
                return ops.host_load(self.inputs[attrs["stream"]])
            case "host_store":
                return ops.host_store(self.outputs[attrs["stream"]], *ts)
            case "remote_load" | "remote_load_" | "remote_store":
                result = getattr(ops, op)(self.buffers[attrs["buffer"]], ts[-1], *ts[:-1])
                return None if result is None else plain(result)
            case "call":
                return ops.call(self.graphs[attrs["graph"]], *ts)
            case "repeat":
                return ops.repeat(self.graphs[attrs["graph"]], attrs["count"], *ts)
            case "repeat_while":
                return ops.repeat_while(self.graphs[attrs["graph"]], *ts)
            case "conditional":
                split = 1 + len(attrs["then"].inputs)
                branches = self.graphs[attrs["then"]], self.graphs[attrs["otherwise"]]
                return ops.conditional(ts[0], *branches, ts[1:split], ts[split:], allow_by_ref=True)
        return getattr(ops, op)(*ts, **attrs)


def collective(op, t, group, reduction=None, axis=None, shape=None):
    match op:
        case "all_reduce" | "all_reduce_":
            return getattr(collectives, f"replicated_{op}")(t, reduction, group)
        case "reduce_scatter":
            return collectives.replicated_reduce_scatter(t, reduction, group)
        case "gather_concat" | "gather_new_axis":
            return collectives.replicated_all_gather(t, axis, group, op.removeprefix("gather_"))
        case "gather_shards":
            shard = ops.init(t.shape, t.dtype, meta_shape=shape) + t
            return collectives.replicated_all_gather(shard, group=group)
        case "sharded_slice":
            return collectives.replica_sharded_slice(t, group)
        case "replicated_slice":
            return collectives.replicated_slice(t, axis, group)


def spec(type):
    return type.shape, getattr(popxl, type.dtype)


def plain(t):
    """Return a view without a `meta_shape`, so that any tensor of its shape can stand for it."""
    return ops.flatten_(t) if t.meta_shape else t
