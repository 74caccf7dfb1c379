"""Drawn sequences of calls on two Sessions of one Ir, held against a model in plain Python."""

import contextlib
import json
import shutil
import signal
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from jax.experimental import io_callback

import popart
import popxl
from popxl import ops
from popxl_addons import NamedTensors, TaskSession
from tests.programs import load, store
from tests.runtime.models import mapped

SIZES = {"plain": 2, "remote": 2, "mapped": 2, "seen": 2, "neighbour": 2, "borrowed": 1 << 16}
WRITES = {None: {"plain", "remote", "mapped"}, "evaluate": {"seen"}}


class Program:
    """Each entry point adds 1 to what it `WRITES`, calls `during_run`, and shows every variable."""

    def __init__(self, folder, replicas, placement):
        self.folder, self.during_run, self.streams = folder, lambda: None, {}
        data = {name: np.zeros(size, np.int32) for name, size in SIZES.items()}
        data["mapped"] = mapped(folder / "mapped", data["mapped"])
        ir = popxl.Ir(replicas)
        with ir.main_graph:
            self.buffer = popxl.remote_buffer((SIZES["remote"],), popxl.int32, 2)
            self.slots = {"remote": 0, "neighbour": 1}
            self.variables = {
                name: popxl.remote_variable(x, self.buffer, self.slots[name], name=name)
                if name in self.slots
                else popxl.variable(x, name=name)
                for name, x in data.items()
            }
        for name in WRITES:
            with ir.entry_point(name) if name else ir.main_graph, popxl.in_sequence():
                self.streams[name] = self.step(WRITES[name])
        state = NamedTensors(**self.variables)
        self.sessions = [TaskSession([], [], state, 1000, ir, placement=placement) for _ in "ab"]

    def step(self, written):
        stream, offset = load(np.int32(0))
        shown = ops.remote_load(popxl.remote_buffer((), popxl.int32), offset)
        values = []
        for name, t in self.variables.items():
            if name in self.slots:
                t = ops.remote_load(self.buffer, self.slots[name])
            if name in written:
                t += 1
                if name in self.slots:
                    ops.remote_store(self.buffer, self.slots[name], t)
            values.append(t[-1:] + shown)
        return stream, store(popxl.custom_op(self.calling_back)(ops.concat(values)))

    def calling_back(self, x):
        def on_host(x):
            self.during_run()
            return x

        return io_callback(on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def run(self, session, point, offset=0):
        stream, shown = self.streams[point]
        offsets = np.full(session._full_input_shape(()), offset, np.int32)
        rows = session.run({stream: offsets}, entry_point=point)[shown].reshape(-1, len(SIZES))
        return dict(zip(SIZES, rows[-1].tolist(), strict=True))


@dataclass
class Side:
    """The model of one Session. A variable that is lost is None on the device."""

    device: dict | None = None
    changed: set = field(default_factory=set)
    suspect: set = field(default_factory=set)
    steps: int = 0

    @property
    def is_lost(self):
        return self.device is not None and None in self.device.values()


which, points, names = (
    st.sampled_from([0, 1]),
    st.sampled_from([*WRITES]),
    st.sampled_from([*SIZES]),
)
paths = st.sampled_from(["a.safetensors", "b.safetensors", "c", "d"])


class Machine(RuleBasedStateMachine):
    def __init__(self, program):
        super().__init__()
        self.program, self.sessions, self.sides = program, program.sessions, [Side(), Side()]
        self.folder, self.files = Path(tempfile.mkdtemp(dir=program.folder)), {}
        self.host, self.aside, self.written = dict.fromkeys(SIZES, 0), {}, 0
        zeros = {name: np.zeros(size, np.int32) for name, size in SIZES.items()}
        safetensors.numpy.save_file(zeros, self.folder / "zeros")
        for session in self.sessions:
            session.load_variables(self.folder / "zeros")
            session.session_state = {"steps": 0}

    def teardown(self):
        for session in self.sessions:
            session._was_attached_stack.clear()
            session._device.detach()
        shutil.rmtree(self.folder)

    def values(self, side):
        return side.device or self.host | self.aside

    def suspects(self, side):
        return side.suspect if side.device else set(self.aside)

    def set_host(self, values):
        self.host |= values
        self.aside = {name: x for name, x in self.aside.items() if name not in values}

    def download(self, side):
        sound = {name for name in side.changed - side.suspect if side.device[name] is not None}
        self.set_host({name: side.device[name] for name in sound})
        side.changed -= sound

    def upload(self, side, names):
        side.device = (side.device or {}) | {n: (self.host | self.aside)[n] for n in names}
        side.changed -= set(names)
        side.suspect = side.suspect - set(names) | self.aside.keys() & names

    def attached(self, i):
        if self.sides[i].device is None:
            self.sessions[i].__enter__()
            self.upload(self.sides[i], SIZES)
        return self.sides[i], self.sessions[i]

    def model_run(self, side, point, is_fault=False):
        for name in WRITES[point]:
            side.device[name] += 1
        side.changed |= WRITES[point]
        side.suspect = side.suspect | WRITES[point] if is_fault else side.suspect - WRITES[point]
        side.steps += point is None and not is_fault

    @rule(i=which)
    def attach(self, i):
        self.attached(i)

    @rule(i=which, error=st.sampled_from([None, KeyboardInterrupt]), keeps=st.booleans())
    def detach(self, i, error, keeps):
        side, session = self.attached(i)
        session.weights_to_host_on_exit = keeps
        assert not session.__exit__(error, error and error(), None)
        if keeps:
            self.download(side)
            kept = {n: side.device[n] for n in side.changed if side.device[n] is not None}
            self.aside |= kept
            side.changed -= kept.keys()
        side.device = None

    @rule(i=which, point=points, event=st.sampled_from([None, None, "fault", "failure"]))
    def run(self, i, point, event):
        side, session = self.attached(i)
        if side.is_lost:
            with pytest.raises(popart.popart_runtime_error, match="lost"):
                self.program.run(session, point)
        elif event == "fault":
            with pytest.raises(popart.exception, match="out of range"):
                self.program.run(session, point, offset=1)
            self.model_run(side, point, is_fault=True)
        elif event == "failure":
            with self.calling(lambda: 1 / 0), pytest.raises(popart.exception, match="lost"):
                self.program.run(session, point)
            side.device |= dict.fromkeys(WRITES[point] | ({"neighbour"} if not point else set()))
        else:
            self.model_run(side, point)
            assert self.program.run(session, point) == side.device

    @contextlib.contextmanager
    def calling(self, during_run):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.program, "during_run", during_run)
            yield

    @rule(i=which, point=points, path=paths)
    def save_from_a_handler(self, i, point, path):
        side, session = self.attached(i)
        if side.is_lost:
            return
        self.model_run(side, point)
        calls = []
        before = signal.signal(signal.SIGUSR1, lambda *_: calls.append(self.save(i, path)))
        try:
            with self.calling(lambda: signal.raise_signal(signal.SIGUSR1)):
                self.program.run(session, point)
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert calls

    @rule(i=which, name=names)
    def read(self, i, name):
        side, t = self.sides[i], self.program.variables[name]
        if self.values(side)[name] is None:
            with pytest.raises(popart.popart_runtime_error, match="lost"):
                self.sessions[i].get_tensor_data(t)
            return
        assert set(np.unique(self.sessions[i].get_tensor_data(t))) == {self.values(side)[name]}
        if side.device:
            self.download(side)

    @rule(i=which, name=names)
    def write(self, i, name):
        side, self.written = self.sides[i], self.written + 100
        data = np.full(SIZES[name], self.written, np.int32)
        with pytest.raises(popart.exception) if side.is_lost else contextlib.nullcontext():
            self.sessions[i].write_variable_data(self.program.variables[name], data)
        if not side.is_lost:
            self.set_host({name: self.written})
            if side.device:
                self.upload(side, {name})

    @rule(i=which)
    def accept(self, i):
        side, session = self.attached(i)
        if not side.is_lost:
            session.weights_to_host()
            side.changed |= {n for n in side.suspect if self.aside.get(n) == side.device[n]}
            side.suspect = set()
            self.download(side)

    @rule(i=which)
    def go_back(self, i):
        side, session = self.attached(i)
        session.weights_from_host()
        self.aside = {}
        self.upload(side, SIZES)

    @rule(i=which, path=paths)
    def save(self, i, path):
        side, session = self.sides[i], self.sessions[i]
        save = session.save_variables if "." in path else session.save_checkpoint
        is_dropped = side.device is None and side.changed
        if side.is_lost or is_dropped or (self.suspects(side) and path in self.files):
            with pytest.raises((RuntimeError, popart.popart_runtime_error)):
                save(self.folder / path)
        else:
            save(self.folder / path)
            self.files[path] = dict(self.values(side)), side.steps
        if side.device and not side.is_lost:
            self.download(side)

    @rule(i=which, path=paths)
    def load(self, i, path):
        if path not in self.files:
            return
        side, session, (values, steps) = self.sides[i], self.sessions[i], self.files[path]
        if "." in path:
            session.load_variables(self.folder / path, mmap=self.written % 200 > 0)
        else:
            session.load_checkpoint(self.folder / path)
            side.steps = steps
        self.set_host(values)
        side.changed = set()
        if side.device:
            self.upload(side, SIZES)

    @invariant()
    def every_file_holds_what_it_should(self):
        assert set(np.unique(np.fromfile(self.program.folder / "mapped", np.int32))) == {
            self.host["mapped"]
        }
        for path, (values, steps) in self.files.items():
            if (place := self.folder / path).is_dir():
                assert json.loads((place / "session_info.json").read_text()) == {"steps": steps}
                arrays = {name: np.load(place / f"model/{name}.npz")[name] for name in SIZES}
            else:
                arrays = safetensors.numpy.load_file(place)
            assert {name: (x.min(), x.max()) for name, x in arrays.items()} == {
                name: (x, x) for name, x in values.items()
            }


@pytest.mark.parametrize(
    ("replicas", "placement", "examples", "size"),
    [
        (1, None, 15, 2),
        pytest.param(1, None, 120, 2, marks=pytest.mark.long),
        pytest.param(2, "folded", 40, 2, marks=pytest.mark.long),
        pytest.param(1, None, 30, 1 << 15, marks=pytest.mark.long),  # These are given by address.
    ],
)
def test_every_read_and_every_file_agrees_with_the_model(
    tmp_path, monkeypatch, replicas, placement, examples, size
):
    for name in SIZES.keys() - {"borrowed"}:
        monkeypatch.setitem(SIZES, name, size)
    program = Program(tmp_path, replicas, placement)
    drawn = settings(
        max_examples=examples,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(program), settings=drawn)
