"""Try new arithmetic programs. With `--minutes 0`, only the first seed is tried."""

import argparse
import sys

from tests.random_programs.arithmetic.campaign import campaign
from tests.random_programs.arithmetic.checking import check, check_with_low_thresholds
from tests.random_programs.arithmetic.generator import FAMILIES

parser = argparse.ArgumentParser("python -m tests.random_programs.arithmetic", description=__doc__)
parser.add_argument("--first-seed", type=int, required=True)
parser.add_argument("--minutes", type=float, default=1, help="of CPU time (default: 1)")
parser.add_argument("--focus", choices=FAMILIES, help="a family of steps to make more often")
parser.add_argument(
    "--low-thresholds",
    dest="check",
    action="store_const",
    const=check_with_low_thresholds,
    default=check,
    help="compile small arrays as large ones are",
)
sys.exit(0 if campaign(**vars(parser.parse_args())) else 1)
