"""Try new arithmetic programs. With `--minutes 0`, only the first seed is tried."""

import argparse
import sys

from tests.random_programs.arithmetic.campaign import campaign
from tests.random_programs.arithmetic.generator import FAMILIES

parser = argparse.ArgumentParser("python -m tests.random_programs.arithmetic", description=__doc__)
parser.add_argument("--first-seed", type=int, required=True)
parser.add_argument("--minutes", type=float, default=1, help="of CPU time (default: 1)")
parser.add_argument("--focus", choices=FAMILIES, help="a family of steps to make more often")
arguments = parser.parse_args()
sys.exit(0 if campaign(arguments.first_seed, arguments.minutes, arguments.focus) else 1)
