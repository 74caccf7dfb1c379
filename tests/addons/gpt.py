"""A small GPT, trained in the manner of Graphcore's applications.

It is tensor- and data-parallel. Weights, gradients and Adam's moments live in sharded remote
buffers, and one layer at a time is loaded and run over all micro batches. As a script, it trains
under `poprun` and saves each instance's losses and a checkpoint in a folder.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import popdist
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedTensors, NamedVariableFactories, rts
from popxl_addons.layers import Embedding, LayerNorm, Linear
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.optimizers import AdamOptimizerStep
from popxl_addons.remote import NamedRemoteBuffers
from popxl_addons.transforms.repeat_graph import repeat_graph

VOCAB, HIDDEN, HEADS, SEQUENCE, TENSOR_PARALLEL = 128, 64, 4, 16, 2
MICRO_BATCHES, STEPS_PER_RUN = 2, 2
SEED, DROPOUT, LOSS_SCALING, MAX_NORM, LEARNING_RATE = 42, 0.25, 64, 1.0, 3e-3


@dataclass(frozen=True)
class Config:
    dtype: popxl.dtype = popxl.float32
    layers: int = 2
    replicas: int = 4


def peers():
    """The replicas that work on one sequence together."""
    return popxl.gir().replica_grouping(group_size=TENSOR_PARALLEL)


def copies():
    """The replicas that hold the same part of the model."""
    return peers().transpose()


class Embeddings(addons.Module):
    def __init__(self, dtype):
        super().__init__()
        self.word = Embedding(dtype, VOCAB, HIDDEN, replica_grouping=copies())
        self.position = Embedding(dtype, SEQUENCE, HIDDEN)

    def build(self, words):
        x = replicated_all_reduce_identical_grad_inputs(self.word(words), group=peers())
        return x + self.position(popxl.constant(np.arange(SEQUENCE), popxl.int32))


class Attention(addons.Module):
    def __init__(self):
        super().__init__()
        self.qkv = Linear(3 * HIDDEN // TENSOR_PARALLEL, bias=False, replica_grouping=copies())
        self.output = Linear(HIDDEN, bias=False, replica_grouping=copies())

    def build(self, x):
        width = HIDDEN // HEADS
        heads = self.qkv(x).reshape((SEQUENCE, -1, 3 * width)).transpose((1, 0, 2))
        q, k, v = ops.split(heads, 3, axis=2)
        future = np.triu(np.full((SEQUENCE, SEQUENCE), -1e4), 1)
        weights = ops.softmax(q @ k.transpose((0, 2, 1)) * width**-0.5 + future, axis=-1)
        return self.output((weights @ v).transpose((1, 0, 2)).reshape((SEQUENCE, -1)))


class Block(addons.Module):
    def __init__(self):
        super().__init__()
        self.norm = LayerNorm()
        self.up = Linear(4 * HIDDEN // TENSOR_PARALLEL, replica_grouping=copies())
        self.down = Linear(HIDDEN, bias=False, replica_grouping=copies())

    def build(self, x, seed):
        h = replicated_all_reduce_identical_inputs(self.norm(x), group=peers())
        h = self.call_module(Attention(), "attention")(h)[0] + self.down(ops.gelu(self.up(h)))
        h = replicated_all_reduce_identical_grad_inputs(h, group=peers())
        return x + ops.dropout(h, seed, DROPOUT)


class Head(addons.Module):
    def __init__(self):
        super().__init__()
        self.norm = LayerNorm()
        self.logits = Linear(VOCAB // TENSOR_PARALLEL, bias=False, replica_grouping=copies())

    def build(self, x, labels):
        logits = self.logits(replicated_all_reduce_identical_inputs(self.norm(x), group=peers()))
        return cross_entropy_sharded_loss(logits, labels, replica_grouping=peers())


class Phase:
    """The graphs and buffers of one kind of layer, which has `rows` sets of weights."""

    def __init__(self, module, specs, rows=1, recompute=False):
        self.rows = rows
        self.factories, self.fwd = module.create_graph(*specs)
        self.groups = self.factories.replica_groupings
        self.accumulators, self.bwd = addons.autodiff_with_accumulation(
            self.fwd,
            self.fwd.args.tensors,
            grads_required=[t for t in self.fwd.graph.inputs[:1] if t.dtype.is_floating_point],
            replica_groupings=self.groups,
        )
        if recompute:
            self.bwd = addons.recompute_graph(self.bwd)
        self.inputs, self.output = self.fwd.graph.inputs, self.fwd.graph.outputs[0]
        self.output_grad, self.input_grads = self.bwd.graph.inputs[0], self.bwd.graph.outputs
        self.add_optimizers()
        self.add_transfers()

    def add_optimizers(self):
        adam, self.optimizers, moments = AdamOptimizerStep(cache=True), {}, {}
        for key, weight in self.fwd.args.to_dict().items():
            shard = rts.replica_sharded_spec(weight, self.groups[key])
            moments[key], self.optimizers[key] = adam.create_graph(
                shard,
                shard,
                self.groups[key],
                lr=LEARNING_RATE,
                first_order_dtype=popxl.float32,
                loss_scaling=LOSS_SCALING,
                global_norm=popxl.TensorSpec((), popxl.float32),
                global_norm_max=MAX_NORM,
            )
        self.moments = NamedVariableFactories.from_dict(moments)

    def add_transfers(self):
        weights = addons.named_variable_buffers(self.factories)
        grads = addons.named_variable_buffers(self.factories)
        moments = addons.named_variable_buffers(self.moments, shard_over_dict=False)
        self.state = NamedRemoteBuffers(fwd=weights, optim=moments)
        self.load_weights = addons.load_remote_graph(weights, self.rows)
        self.load_grads = addons.load_remote_graph(grads, self.rows)
        self.load_state = addons.load_remote_graph(self.state, self.rows)
        self.store_grads = addons.store_remote_graph(grads)
        self.store_state = addons.store_remote_graph(self.state)
        shards = NamedTensors.pack(self.load_weights[1], self.load_weights[0].graph.outputs)
        self.gather = rts.all_gather_replica_sharded_graph(shards, replica_groups=self.groups)
        self.reduce = rts.reduce_replica_sharded_graph(
            self.bwd.args.accum, "mean", shard_groups=self.groups, replica_group=copies()
        )

    def serialise(self, loads, streams, stores, seed_input=None):
        results = addons.batch_serialise_fwd_and_grad(
            *(self.fwd, self.bwd, self.fwd.args, MICRO_BATCHES),
            *(loads, streams, stores, seed_input, self.rows),
        )
        self.fwd, self.bwd = (result.graph for result in results)

    def init(self, row, name, memmap_dir):
        factories = NamedVariableFactories(fwd=self.factories, optim=self.moments)
        return factories.init_remote(self.state, row, name, memmap_dir=memmap_dir)

    def weights(self, row):
        return call(self.gather, call(self.load_weights, None, row))

    def forward(self, row, *seed):
        self.fwd.bind(self.weights(row)).call(row, *seed)

    def backward(self, row, squares):
        """Store the gradients, and return `squares` plus the squares of this replica's shards."""
        bound = self.accumulators.init_zero()
        bound.update(self.weights(row))
        self.bwd.bind(bound).call(row)
        grads = call(self.reduce, bound.accum)
        self.store_grads.bind(grads).call(row)
        return sum((grad_reduce_square_add(g, LOSS_SCALING) for g in grads.tensors), squares)

    def update(self, row, norm):
        state, grads = call(self.load_state, None, row), call(self.load_grads, None, row)
        for key, optimizer in self.optimizers.items():
            optimizer.bind(state.optim[key]).call(state.fwd[key], grads[key], norm)
        self.store_state.bind(state).call(row)


def call(graph_and_keys, tree, *arguments):
    graph, keys = graph_and_keys
    return NamedTensors.pack(keys, graph.bind(tree).call(*arguments))


def for_each_layer(layers, fn, *carried):
    """Apply `fn(layer, *carried)` in a loop, and return what it carries."""

    def turn(layer, *carried):
        return layer + 1, *fn(layer, *carried)

    graph = popxl.gir().create_graph(turn, popxl.TensorSpec((), popxl.int32), *carried)
    return ops.repeat(graph, layers, 0, *carried)[1:]


def build(config, placement=None, memmap_dir=None):
    """Return the session. Its first weights come from NumPy's global generator."""
    ir = popxl.Ir("popdist" if popdist.isPopdistEnvSet() else config.replicas)
    ir.num_host_transfers = STEPS_PER_RUN * MICRO_BATCHES
    layers, ids = config.layers, ((SEQUENCE,), popxl.int32)
    with ir.main_graph:
        inputs = addons.InputStreams(words=ids, labels=ids, scale=((), config.dtype))
        outputs = addons.OutputStreams(loss=((), config.dtype), norm=((), popxl.float32))
        seed_variable, seed = addons.seed_variable(SEED, peers())
        x = popxl.TensorSpec((SEQUENCE, HIDDEN), config.dtype)
        first = Phase(Embeddings(config.dtype), [inputs.words.spec])
        block = Phase(Block(), [x, seed.spec], layers, recompute=True)
        last = Phase(Head(), [x, inputs.labels.spec])

        # Row i has what goes into layer i, and its gradient. Peers each keep half.
        tables = [addons.batch_serial_buffer(block.output, shard_group=peers()) for _ in range(2)]
        xs, dxs = (lambda row, table=table: (table, row, peers()) for table in tables)
        loads = {first.inputs[0]: inputs.words, first.output_grad: dxs(0)}
        loads |= {block.inputs[0]: xs(0), block.output_grad: dxs(1)}
        loads |= {last.inputs[0]: xs(layers), last.output_grad: inputs.scale}
        loads |= {last.inputs[1]: inputs.labels}
        stores = {first.output: xs(0), block.output: xs(1)}
        stores |= {block.input_grads[0]: dxs(0), last.input_grads[0]: dxs(layers)}
        first.serialise(loads, {}, stores)
        block.serialise(loads, {}, stores, seed_input=block.inputs[1])
        last.serialise(loads, {last.output: outputs.loss}, stores)

        state = NamedTensors(seed=seed_variable)
        state.insert("embeddings", first.init(0, "embeddings", memmap_dir))
        for i in range(layers):
            state.insert(f"block.{i}", block.init(i, f"block.{i}", memmap_dir), overwrite=True)
        state.insert("head", last.init(0, "head", memmap_dir))

        def forward(layer, seed):
            used, seed = ops.split_random_seed(seed)
            block.forward(layer, used)
            return [seed]

        def backward(turn, squares):
            return [block.backward(layers - 1 - turn, squares)]

        def update(layer, norm):
            block.update(layer, norm)
            return [norm]

        with popxl.in_sequence():
            seed += 1
            first.forward(0)
            for_each_layer(layers, forward, seed)
            last.forward(0)
            squares = last.backward(0, popxl.constant(0.0))
            squares = first.backward(0, *for_each_layer(layers, backward, squares))
            norm = ops.sqrt(ops.collectives.replicated_all_reduce(squares))
            ops.host_store(outputs.norm, norm)
            first.update(0, norm)
            for_each_layer(layers, update, norm)
            last.update(0, norm)

    repeat_graph(ir.main_graph, STEPS_PER_RUN)
    return addons.TaskSession(inputs, outputs, state, ir=ir, placement=placement)


def tokens_of(run, sequences):
    """Return a run's data, by step, micro batch and sequence. Each counts up by its own stride."""
    shape = (2, STEPS_PER_RUN, MICRO_BATCHES, sequences, 1)
    start, stride = np.random.default_rng(run).integers(1, 4, shape)
    return (start + 29 * stride * np.arange(SEQUENCE + 1)) % VOCAB


def train(session, runs):
    """Return the losses, by step, micro batch and local replica, and each step's gradient norm."""
    replicas, local = session.ir.replication_factor, session.ir.instance_replication_factor
    own = slice(popdist.getInstanceIndex() * local, (popdist.getInstanceIndex() + 1) * local)
    offsets = Embedding.get_offsets(VOCAB, TENSOR_PARALLEL)

    def shifted(ids):
        ids = ids.reshape(-1, SEQUENCE)
        ids = addons.tensor_parallel_input(
            ids, TENSOR_PARALLEL, replicas, lambda x, i: x - offsets[i]
        )
        return ids[:, own]

    losses, norms = [], []
    with session:
        for _ in range(runs):
            tokens = tokens_of(session.session_state["steps"], replicas // TENSOR_PARALLEL)
            words, labels = shifted(tokens[..., :-1]), shifted(tokens[..., 1:])
            scale = np.full(words.shape[:2], LOSS_SCALING, session.inputs.scale.dtype.as_numpy())
            outputs = session.run(dict(zip(session.inputs, (words, labels, scale), strict=True)))
            losses += [*outputs[session.outputs.loss].reshape(STEPS_PER_RUN, MICRO_BATCHES, local)]
            norms += [*outputs[session.outputs.norm][:STEPS_PER_RUN, 0]]
    return np.array(losses), np.array(norms)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    np.random.seed(0)
    session = build(Config(), memmap_dir=folder / "weights")
    np.save(folder / f"losses{popdist.getInstanceIndex()}.npy", train(session, 2)[0])
    session.save_checkpoint(str(folder / "checkpoint"))
