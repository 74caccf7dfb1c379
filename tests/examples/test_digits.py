import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"


def test_the_classifier_is_accurate_on_held_out_digits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
