import numpy as np

import popxl
import popxl_addons as addons
from popxl_addons.layers import Linear


class Block(popxl.Module):
    def __init__(self, width):
        self.width, self.kernel, self._secret, self.table = width, (3, 3), 1, np.zeros(99)


def test_a_repr_shows_settings_tensors_and_children():
    model = Block(1)
    model.layers, model.itself = [Block(2), Block(2), Block(3)], model
    with popxl.Ir().main_graph:
        model.weights = {"w": popxl.variable([1.0], name="w")}
    assert repr(model).splitlines() == [
        "Block(",
        "  width=1,",
        "  kernel=(3, 3),",
        "  layers=[2 x Block(width=2, kernel=(3, 3)), Block(width=3, kernel=(3, 3))],",
        "  itself=...,",
        "  weights={'w': Variable[w popxl.dtypes.float32 (1,)]},",
        ")",
    ]


def test_the_modules_of_the_addons_have_it_too():
    model = addons.Module()
    model.head = Linear(10, bias=False)
    assert repr(model) == "Module(head=Linear(out_features=10, bias=False))"
