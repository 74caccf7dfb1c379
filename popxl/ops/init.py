"""Making a tensor from nothing."""

from collections.abc import Iterable
from typing import Literal

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl._build.emit import emit
from popxl._build.tensor_spec import as_spec
from popxl.core.gradient import STOP
from popxl.core.op import Spec, define_op
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.choices import require_one_of
from popxl.tensor import Tensor

_InitType = Literal["zero", "undef"]


@linear_in(())
@define_op(infer=lambda *, spec: spec, grad=STOP)
def _init(*, spec: Spec) -> Array:
    return jnp.zeros(spec.shape, spec.dtype._native)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: _InitType = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Return a tensor that is set to zeros every time this op runs, whichever `init_type`."""
    require_one_of("init_type", init_type, _InitType)
    return emit(_init, name=name, spec=as_spec(shape, dtype, meta_shape))
