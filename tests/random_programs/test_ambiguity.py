"""The ambiguity check refuses exactly what a comparison of every pair of ops does."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl.lowering.pipeline import lower
from popxl.lowering.replicas.placement import Placement
from tests.random_programs.settings import examples


class Program:
    """Builds a graph of vectors, and notes what each op follows, reads and writes."""

    def __init__(self, seed):
        self.rng, self.ir = random.Random(seed), popxl.Ir()
        self.elements, self.producers, self.constants = {}, {}, set()
        self.follows, self.reads, self.writes = [], [], []
        self.stages = None  # Inside `in_sequence`: lists of ops, each after all earlier lists.
        self.mode = None
        self.numbers = itertools.count()
        with self.ir.main_graph:
            for _ in range(self.rng.randint(1, 2)):
                self.fresh(popxl.variable(np.zeros(self.rng.randint(1, 6), np.int32)))
            if self.rng.random() < 0.2:
                self.constants.update(self.elements[self.fresh(popxl.constant([1, 2]))])
            for _ in range(self.rng.randint(1, 6)):
                self.sequence() if self.rng.random() < 0.4 else self.op()

    def sequence(self):
        self.stages = []
        with popxl.in_sequence():
            for _ in range(self.rng.randint(1, 5)):
                mode = self.mode = self.rng.choice([True, True, True, True, False, "pass"])
                with contextlib.nullcontext() if mode is True else popxl.in_sequence(mode):
                    for _ in range(self.rng.randint(1, 2)):
                        self.op()
        self.stages = self.mode = None

    def fresh(self, t):
        self.elements[t] = [next(self.numbers) for _ in range(t.nelms)]
        return t

    def note(self, result, operands, reads=(), writes=()):
        me = len(self.follows)
        before = {self.producers[t] for t in operands if t in self.producers}
        if self.mode in (True, False):
            if self.mode or not self.stages or self.stages[-1][0]:
                self.stages.append((self.mode, []))
            self.stages[-1][1].append(me)
            before.update(op for _, stage in self.stages[:-1] for op in stage)
        self.follows.append(before.union(*(self.follows[op] for op in before)))
        self.reads.append({element for t in reads for element in self.elements[t]})
        self.writes.append(set(writes))
        self.producers[result] = me
        return result

    def pick(self, accept=lambda t: True):
        candidates = [t for t in self.elements if accept(t)]
        return self.rng.choice(candidates[-2:] if self.rng.random() < 0.4 else candidates)

    def op(self):
        rng, t = self.rng, self.pick()
        own, other = self.elements[t], self.pick(lambda other: other.shape == t.shape)
        is_writable = len(set(own)) == len(own) and self.constants.isdisjoint(own)
        match rng.choice(
            ["slice", "slice", "slice", "concat", "read", "add_", "add_", "copy", "call"]
        ):
            case "slice":
                start, step = rng.randrange(len(own)), rng.choice([1, 2, -1, -3, 9])
                view = self.note(ops.slice_(t, start, None, step), [t])
                self.elements[view] = own[start::step]
            case "concat":
                other = self.pick()
                view = self.note(ops.concat_([t, other]), [t, other])
                self.elements[view] = own + self.elements[other]
            case "add_" if is_writable:
                self.elements[self.note(ops.add_(t, other), [t, other], [other], own)] = own
            case "add_":
                self.fresh(self.note(ops.add_(t, other), [t, other], [t, other]))
            case "copy" if is_writable:
                result = ops.var_updates.copy_var_update_(t, other)
                self.elements[self.note(result, [t, other], writes=own)] = own
            case "call" if is_writable:
                graph = self.ir.create_empty_graph()
                with graph:
                    popxl.graph_output(ops.relu_(popxl.graph_input(t.shape, t.dtype, by_ref=True)))
                self.fresh(self.note(ops.call(graph, t)[0], [t], [t]))
            case _:
                self.fresh(self.note(t + other, [t, other], [t, other]))

    def is_ambiguous(self):
        return any(
            a not in self.follows[b] and self.writes[w] & (self.reads[r] | self.writes[r])
            for a, b in itertools.combinations(range(len(self.follows)), 2)
            for w, r in ((a, b), (b, a))
        )

    def is_refused(self):
        try:
            lower(self.ir._program.main, Placement(1, 1))
        except PopartError as error:
            assert str(error).startswith("Inplacing ambiguity detected.")
            return True
        return False


@pytest.mark.long
@examples(400)
@given(seed=st.integers(0, 2**32))
def test_the_check_agrees_with_brute_force(seed):
    program = Program(seed)
    assert program.is_refused() == program.is_ambiguous()


def test_many_programs_with_several_writers_fall_on_each_side():
    programs = [Program(seed) for seed in range(300)]
    verdicts = [p.is_ambiguous() for p in programs if sum(map(bool, p.writes)) > 1]
    assert min(verdicts.count(True), verdicts.count(False)) > 25
