"""Ctrl-C and `repeat_while`."""

import signal
import time

import pytest

from tests.runtime.models import finish, start_python

pytestmark = [pytest.mark.long, pytest.mark.on_a_cpu]

SCRIPT = """
import os, signal, sys, numpy as np, popxl
from popxl import ops
from tests.programs import load, store

signal.signal(signal.SIGINT, signal.default_int_handler)
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
size, replicas = map(int, sys.argv[1:3])
ir = popxl.Ir(replicas)
with ir.main_graph:
    source, limit = load(np.float32(0))
    total = popxl.variable(np.zeros(size, np.float32), name="total")
    def body(_, x, limit):
        x = ops.collectives.replicated_all_reduce(x, "max") + 1
        return x[0] < limit, x
    arguments = popxl.constant(True), total * 0, limit
    total += ops.repeat_while(ir.create_graph(body, *arguments), *arguments)[1]
with popxl.Session(ir, "cpu", placement="spread") as session:
    run = lambda limit: session.run({source: np.full((replicas,) * (replicas > 1), limit, "f")})
    run(3)
    print("ready", flush=True)
    try:
        run(np.inf)
    except KeyboardInterrupt as error:
        print("Ctrl-C has stopped this loop" in str(error.__context__) or error.__context__ is None)
    session.weights_from_host()
    run(5)
    is_restored = signal.set_wakeup_fd(-1) == writer
    print(session.get_tensor_data(total)[0], os.read(reader, 1)[0], is_restored)
"""


@pytest.mark.parametrize(("size", "replicas", "presses"), [(1, 1, 1), (100_000, 1, 2), (1, 2, 1)])
def test_ctrl_c_stops_an_endless_loop_and_the_session_goes_on(size, replicas, presses):
    process = start_python(SCRIPT, size, replicas)
    assert process.stdout.readline() == "ready\n"
    for _ in range(presses):
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
    assert finish(process)[0] == f"True\n5.0 {signal.SIGINT:d} True\n"


def test_a_loop_that_ends_soon_after_ctrl_c_leaves_whole_state():
    script = """
import os, signal, popxl, pytest
from popxl import ops

signal.signal(signal.SIGINT, signal.default_int_handler)
ir = popxl.Ir()
with ir.main_graph:
    total = popxl.variable(0)
    arguments = popxl.constant(True), total
    body = ir.create_graph(lambda _, x: (x < 1000, x + 1), *arguments)
    total += ops.repeat_while(body, *arguments)[1]
session = popxl.Session(ir, "cpu")
point = session._Session__entry_points[None]
call = point.call
point.call = lambda *arguments: (os.kill(os.getpid(), signal.SIGINT), call(*arguments))[1]
with pytest.raises(KeyboardInterrupt), session:
    session.run()
print(session.get_tensor_data(total))
"""
    assert finish(start_python(script)) == ("1001\n", "")
