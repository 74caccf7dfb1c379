import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"


def test_the_classifier_is_accurate_on_held_out_digits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95


def test_replicas_that_a_launcher_sets_must_divide_the_batch(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    monkeypatch.setenv("POPXL_NUM_REPLICAS", "3")
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "must divide the batch of 64" in capsys.readouterr().err
