"""The few names of PopART's IR that programs use. Any other is refused, with a way out."""

from popart._internal.ir import op, patterns
from popxl._base import refusals
from popxl._build.stand_ins import Op

__getattr__ = refusals.refuse_the_rest(
    __name__, "Inspect graphs with `Graph.listing()`, and add ops with `popxl.custom_op`."
)
