"""The user's `XLA_FLAGS` apply beside popxl's own options."""

import ast
import re

import pytest

import popxl
from popxl.runtime.compile import xla_flags
from tests.runtime.models import finish, start_python, summer

CHAIN = """
import numpy as np, popxl
from popxl import ops

ir = popxl.Ir()
with ir.main_graph:
    w = popxl.variable(np.ones(1024, "f"))
    w += ops.tanh(ops.sin(w) * ops.exp(-w))
popxl.Session(ir)
"""


@pytest.mark.long
@pytest.mark.parametrize("in_a_file", [False, True])
def test_xla_compiles_with_both_the_users_flags_and_ours(tmp_path, in_a_file):
    flags = (
        "--xla_disable_hlo_passes='fusion,cse' --xla_cpu_prefer_vector_width=128 "
        f"--xla_disable_hlo_passes=constant_folding --xla_dump_to={tmp_path}"
    )
    (tmp_path / "flags").write_text(flags)
    _, log = finish(start_python(CHAIN, XLA_FLAGS=str(tmp_path / "flags") if in_a_file else flags))
    (dump,) = tmp_path.glob("*popxl*.debug_options")
    used = dump.read_text()
    disabled = set(re.findall(r'xla_disable_hlo_passes: "(.*)"', used))
    assert disabled == {"fusion", "cse", "constant_folding", "cse_barrier_expander"}
    assert "xla_cpu_prefer_vector_width: 128" in used and "MEMORY_OPTIMIZED" in used
    assert "XLA_FLAGS" not in log


@pytest.mark.long
def test_a_list_of_the_only_passes_to_run_loses_those_that_we_disable():
    script = """
from popxl.runtime.compile.xla_flags import merged
print(merged({"xla_disable_hlo_passes": "b,d"}))
"""
    out, _ = finish(start_python(script, XLA_FLAGS="--xla_enable_hlo_passes_only=a,b,c"))
    assert ast.literal_eval(out) == {
        "xla_enable_hlo_passes_only": "a,c",
        "xla_disable_hlo_passes": "",
    }


@pytest.mark.parametrize(
    ("flags", "warnings"),
    [
        ("--xla_allow_excess_precision", 1),
        ("--xla_cpu_enable_fast_math=True --xla_cpu_experimental_ynn_fusion_type=reduce", 2),
        ("--xla_allow_excess_precision=true --xla_allow_excess_precision=false", 0),
        ("--xla_cpu_experimental_ynn_fusion_type='' --xla_cpu_enable_fast_math=0", 0),
    ],
)
def test_a_flag_that_can_change_values_is_warned_of_once(monkeypatch, capfd, flags, warnings):
    popxl.Session(summer().ir)  # XLA reads its flags now, so those below do not reach other tests.
    xla_flags._warn_once.cache_clear()
    monkeypatch.setenv("XLA_FLAGS", flags)
    for _ in range(2):
        popxl.Session(summer().ir)
    assert capfd.readouterr().err.count("XLA_FLAGS has --xla_") == warnings
