import importlib
import re

import numpy as np
import pytest

from benchmarks import __main__ as bench
from benchmarks import gpu, gpu_check, gpu_decoding, gpu_gpt, gpu_rows, llama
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

    for module in (gpu, gpu_decoding, gpu_gpt):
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


@pytest.mark.long
def test_the_gpu_check_reports_each_result_and_outlives_a_crash(tmp_path, monkeypatch):
    crashing = tmp_path / "test_crashing.py"
    crashing.write_text(
        "import os\ndef test_a(): pass\ndef test_b(): assert 0\ndef test_c(): os.abort()\n"
    )
    float8 = next(row for row in gpu_rows.GPU_ROWS if row.name == "gpu-float8")
    broken = pair("broken", "", ("a", "gpu.products", {"dtype": "float9"}), ("b", "", {}), None)
    monkeypatch.setattr(gpu_check, "TESTS", [[str(crashing), "-p", "no:cacheprovider"]])
    monkeypatch.setattr(
        gpu_rows, "GPU_ROWS", [broken._replace(contenders=broken.contenders[:1]), float8]
    )
    assert gpu_check.main(["--tiny", "--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"1 passed, 1 failed, \*\*crashed \(Aborted\)\*\* in `.*::test_c`", report)
    assert re.search(r"FAILED .*::test_b", report) and "float9" in report
    assert re.search(r"gpu-float8, float16: [\d.]+ ms, ratio [\d.]+\n\n2 failures", report)


@pytest.mark.long
@pytest.mark.on_a_cpu
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_llama_in_remote_buffers_agrees_with_transformers(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(
        llama, "time_steps", lambda step, seconds: {"y": [step() for _ in range(4)]}
    )
    config = {"layers": 2, "width": 512, "hidden": 768, "heads": 8, "vocabulary": 1024}
    llama.write_files(tmp_path, **config)
    expected = llama.in_transformers(**config)["y"]
    for folder in None, tmp_path:
        np.testing.assert_allclose(llama.in_popxl(folder, **config)["y"], expected, rtol=5e-3)


def test_the_gpu_check_stops_what_hangs():
    problem, *_ = gpu_check.in_a_process(["timeit", "import time; time.sleep(60)"], 0.1)
    assert problem == "stopped after 0 s"


def test_the_gpu_check_says_when_there_is_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "measured", lambda *arguments: (None, {"name": None}))
    assert gpu_check.main(["--report", str(tmp_path / "report.md")]) == 1
    assert "finds no GPU" in capsys.readouterr().out


def test_the_gpu_check_names_files_that_exist():
    files = [each for group in gpu_check.TESTS for each in group if each.endswith(".py")]
    assert files and all((gpu_check.ROOT / each).is_file() for each in files)
