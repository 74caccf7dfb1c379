"""Says what is wrong with the results that popxl gives for a program."""

import collections
import traceback
from typing import NamedTuple

import numpy as np

from tests.random_programs.arithmetic.oracle import Mismatch, compare
from tests.random_programs.arithmetic.running import run


class Verdict(NamedTuple):
    """`failure` names the kind of what went wrong, and is empty if nothing did."""

    failure: str
    message: str = ""
    counts: collections.Counter | None = None


def check(program):
    try:
        with np.errstate(all="ignore"):
            return Verdict("", counts=compare(program, run(program)))
    except Mismatch as mismatch:
        return Verdict("wrong value", str(mismatch))
    except Exception as error:
        return Verdict(type(error).__name__, traceback.format_exc(-3))
