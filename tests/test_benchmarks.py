import importlib

import numpy as np
import pytest

from benchmarks import __main__ as bench
from benchmarks import gpu, gpu_gpt, gpu_rows
from benchmarks.rows import pair


@pytest.mark.parametrize(("seconds", "missed"), [(0.149, False), (0.15, False), (0.152, True)])
def test_a_ratio_is_judged_before_it_is_rounded(monkeypatch, capsys, seconds, missed):
    samples = [[{"seconds": s, "peak_mb": 1}] for s in (seconds, 1.0)]
    monkeypatch.setattr(bench, "measure", lambda contenders, rounds: samples)
    bench.print_row(pair("row", "Row", ("a", "f", {}), ("b", "g", {}), 0.15), rounds=1)
    assert ("missed" in capsys.readouterr().out) == missed


@pytest.mark.long
@pytest.mark.parametrize("row", gpu_rows.GPU_ROWS[1:], ids=lambda row: row.name)
def test_the_contenders_for_a_gpu_agree_at_a_tiny_size(row, monkeypatch):
    def untimed(step):
        return {"results": [float(step()) for _ in range(3)]}

    def in_this_process(function, **arguments):
        module, name = function.split(".")
        return getattr(importlib.import_module(f"benchmarks.{module}"), name)(**arguments)

    for module in (gpu, gpu_gpt):
        monkeypatch.setattr(module, "time_steps", untimed)
    monkeypatch.setattr(bench, "in_fresh_process", in_this_process)
    (ours,), *_ = bench.measure(gpu_rows.tiny(row).contenders, rounds=1)
    assert np.isfinite(ours["results"]).all() and np.all(ours["results"])


@pytest.mark.parametrize(("name", "has_torch"), [(None, False), ("H100", False), ("H100", True)])
def test_the_rows_for_a_gpu_run_where_there_is_one(monkeypatch, name, has_torch):
    found = {"name": name, "has_torch": has_torch}
    monkeypatch.setattr(bench, "in_fresh_process", lambda function: found)
    rows = bench.rows_for_the_gpu([], is_tiny=False)
    assert len(rows) == (len(gpu_rows.GPU_ROWS) if name else 0)
    assert any("torch" in each.function for row in rows for each in row.contenders) == has_torch
