"""How many programs to try. `POPXL_FUZZ=20 pytest tests/random_programs` tries 20 times as many."""

import os

from hypothesis import HealthCheck, Phase, settings


def examples(count):
    """The same `count` examples every time, or many new ones if `POPXL_FUZZ` is set."""
    factor = os.environ.get("POPXL_FUZZ")
    return settings(
        max_examples=count * int(factor or 1),
        derandomize=not factor,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[Phase.generate],  # A smaller seed is no simpler a program.
        suppress_health_check=list(HealthCheck),
    )
