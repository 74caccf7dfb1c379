"""Many programs import this module and never use it, so only a use is refused."""

from popxl._base import refusals

__getattr__ = refusals.refuse_the_rest(
    __name__, "Inspect graphs with `Graph.listing()`, and add ops with `popxl.custom_op`."
)
