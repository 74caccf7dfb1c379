import pytest

from benchmarks import __main__ as bench
from benchmarks.rows import pair


@pytest.mark.parametrize(("seconds", "missed"), [(0.149, False), (0.15, False), (0.152, True)])
def test_a_ratio_is_judged_before_it_is_rounded(monkeypatch, capsys, seconds, missed):
    samples = [[{"seconds": s, "peak_mb": 1}] for s in (seconds, 1.0)]
    monkeypatch.setattr(bench, "measure", lambda contenders, rounds: samples)
    bench.print_row(pair("row", "Row", ("a", "f", {}), ("b", "g", {}), 0.15), rounds=1)
    assert ("missed" in capsys.readouterr().out) == missed
