"""What earlier versions stored still opens. `stored/` was written by `write` at commit 876d2b5."""

import shutil
from pathlib import Path

import numpy as np

import popxl
from popxl_addons import NamedTensors, TaskSession
from popxl_addons.layers import Linear
from popxl_addons.optimizers.adam import AdamOptimizerStep

STORED = Path(__file__).with_name("stored")
WEIGHT = np.arange(6, dtype=np.float16).reshape(2, 3)


def trainer(memmap_dir):
    """Each step of Adam, with a gradient of 0.5 and a rate of 1, takes 1 from the weight."""
    with (ir := popxl.Ir()).main_graph, popxl.in_sequence():
        layer = Linear(3, bias=False).create_graph(popxl.constant(WEIGHT[:, :2]))[0]
        weights, grad = layer.init("layer", memmap_dir=memmap_dir), popxl.constant(WEIGHT * 0 + 0.5)
        factories, step = AdamOptimizerStep().create_graph(
            weights.weight, grad, lr=1.0, beta1=0.5, beta2=0.5, weight_decay=0
        )
        moments = factories.init("adam", memmap_dir=memmap_dir)
        step.bind(moments).call(weights.weight, grad)
    return TaskSession([], [], NamedTensors(layer=weights, adam=moments), ir=ir), weights.weight


def write(folder):
    (folder / "memmaps").mkdir(parents=True)
    session, weight = trainer(str(folder / "memmaps"))
    session.write_variable_data(weight, WEIGHT)
    with session:
        session.run()
        session.run()
        session.save_checkpoint(folder / "checkpoint")


def assert_resumes(session, weight):
    state = session.get_named_tensors_data()
    np.testing.assert_allclose(state.layer.weight, WEIGHT - 2, atol=0.01)
    np.testing.assert_array_equal(state.adam.first_order, np.full((2, 3), 0.375))
    np.testing.assert_array_equal(state.adam.second_order, np.full((2, 3), 0.1875))
    with session:
        session.run()
    np.testing.assert_allclose(session.get_tensor_data(weight), WEIGHT - 3, atol=0.01)


def test_a_task_sessions_folder():
    session, weight = trainer(None)
    session.load_checkpoint(STORED / "checkpoint", report_missing="error")
    assert session.session_state == {"steps": 2}
    assert_resumes(session, weight)


def test_a_memmap_dir(tmp_path):
    assert_resumes(*trainer(str(shutil.copytree(STORED / "memmaps", tmp_path / "memmaps"))))
