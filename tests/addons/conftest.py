import pytest

import popxl


@pytest.fixture
def ir():
    """An Ir of one replica, with its main graph current."""
    ir = popxl.Ir()
    with ir.main_graph:
        yield ir
