import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "addons_digits.py"


@pytest.mark.long
def test_the_classifier_is_accurate_on_held_out_digits(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
