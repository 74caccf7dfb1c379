"""The cache key covers the ops of other packages."""

import pytest

import popxl
from popxl._build.emit import emit
from popxl.core.fingerprint import fingerprint
from popxl.core.gradient import STOP
from popxl.core.op import define_op
from tests.runtime.models import finish, start_python

OP = """
from popxl.core.gradient import STOP
from popxl.core.op import define_op
from extension.factors import FACTOR

@define_op(infer=lambda t: t, grad=STOP)
def scale(t):
    return t * FACTOR
"""
SCRIPT = """
import sys
sys.path.append(sys.argv[1])
import popxl
from extension import scale
from popxl._build.emit import emit
from tests.programs import store

ir = popxl.Ir()
with ir.main_graph:
    y = store(emit(scale, popxl.variable(5)))
with popxl.Session(ir) as session:
    print(session.run()[y], session.report().cache_hit)
"""


@pytest.mark.long
def test_an_edit_anywhere_in_an_ops_package_compiles_it_again(tmp_path):
    (package := tmp_path / "extension").mkdir()
    (package / "__init__.py").write_text(OP)
    settings = {"POPXL_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    for factor, printed in (2, "10 False"), (3, "15 False"), (2, "10 True"):
        (package / "factors.py").write_text(f"FACTOR = {factor}")
        assert finish(start_python(SCRIPT, tmp_path, **settings))[0].strip() == printed


def test_ops_that_differ_only_in_what_they_close_over_never_share_a_key():
    def key(factor):
        with (ir := popxl.Ir()).main_graph:
            emit(define_op(infer=lambda t: t, grad=STOP)(lambda t: t * factor), popxl.variable(1))
        return fingerprint(ir._program)

    assert key(2) != key(3)
