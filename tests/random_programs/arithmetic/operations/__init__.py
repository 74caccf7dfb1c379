"""Each op as popxl builds it, and as the oracle computes it and its gradient.

The oracle's arrays have the replicas as their first axis, and the operands of an elementwise op
have one rank. Attributes number the axes as popxl does.
"""

from tests.random_programs.arithmetic.operations.attention import ATTENTION
from tests.random_programs.arithmetic.operations.collectives import COLLECTIVES
from tests.random_programs.arithmetic.operations.convolutions import CONVOLUTIONS
from tests.random_programs.arithmetic.operations.elementwise import CAST, ELEMENTWISE
from tests.random_programs.arithmetic.operations.movements import MOVEMENTS
from tests.random_programs.arithmetic.operations.reductions import REDUCTIONS
from tests.random_programs.arithmetic.operations.updates import UPDATES

OPERATIONS = {
    **ELEMENTWISE,
    **MOVEMENTS,
    **REDUCTIONS,
    **CONVOLUTIONS,
    **ATTENTION,
    **COLLECTIVES,
    **UPDATES,
    "cast": CAST,
}
