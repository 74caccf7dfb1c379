"""Remembering what an array is a transpose of, since XLA picks no layouts of its own on a CPU.

A matrix product can then read its operand where it lies, and two transposes can cancel.
Convolutions and pooling want the channels last, so the transpose of a convolution's result is also
moved past the ops that follow it, until it meets the opposite one:

    relu(transpose(y) + bias)   becomes   transpose(relu(y + transpose(bias)))
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from popxl.lowering.equations import (
    Annotated,
    Equation,
    Operand,
    PrimitiveRule,
    Recomputable,
    plain,
)

_ELEMENTWISE = (
    "abs add add_any and convert_element_type div eq erf erfc exp ge gt integer_pow is_finite le "
    "log logistic lt max min mul ne neg not or pow rsqrt select_n sign sqrt square sub tanh"
)
# A barrier would slow down a loop over fewer elements.
_SMALLEST_STORED = 32


@dataclass(frozen=True, eq=False)
class Transposed(Annotated):
    """An array that equals `source.transpose(permutation)`.

    Attributes:
        is_image: The source has its channels last, so later ops should work on the source.
    """

    source: Array
    permutation: tuple[int, ...]
    is_image: bool


@dataclass(frozen=True, eq=False)
class Product(Recomputable):
    """A matrix product. Its transpose is the product of the operands in the other order.

    Attributes:
        swapped_order: The permutation that exchanges the axes of the two operands.
        swapped: Traces that other product.
    """

    swapped_order: tuple[int, ...]
    swapped: Callable[[], Operand]


def transposed(x: Operand, permutation: Iterable[int], as_image: bool = False) -> Operand:
    """Return `x` with its axes in that order, made by one transpose at most."""
    order = tuple(map(int, permutation))
    if isinstance(x, Transposed):
        order, as_image = tuple(x.permutation[axis] for axis in order), as_image or x.is_image
        x = x.source
    if order == tuple(range(len(order))):
        return plain(x)
    if isinstance(x, Product) and order == x.swapped_order:
        return x.swapped()
    return Transposed(lax.transpose(plain(x), order), plain(x), order, as_image)


def stored(x: Array) -> Array:
    """Return `x`, which XLA must compute once and hold in memory with its axes in this order."""
    # A barrier alone lets XLA keep the layout from before a transpose, and copy it afterwards.
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))


def channels_to(axis: int, x: Array) -> Operand:
    """Move the last axis of an image to `axis`, in a way that later ops see through."""
    return transposed(x, (*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)), as_image=True)


def is_image(x: Operand) -> TypeGuard[Transposed]:
    """Whether an op on `x` should rather work on its source, which has the channels last."""
    return isinstance(x, Transposed) and x.is_image


def remaining_order(x: Transposed, removed: Sequence[int]) -> list[int]:
    """Return the permutation that is left when some axes are taken out of `x` and of its source."""
    kept = [source for axis, source in enumerate(x.permutation) if axis not in removed]
    return [sorted(kept).index(source) for source in kept]


def transposes(equation: Equation, x: Operand) -> Operand:
    """The rule for `transpose`."""
    return transposed(x, equation.params["permutation"])


def squeezed_transposes(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `squeeze`, which `jnp.matmul` puts after the transpose of a batch of one."""
    if not isinstance(x, Transposed):
        return None
    axes = equation.params["dimensions"]
    source = lax.squeeze(x.source, [x.permutation[axis] for axis in axes])
    return transposed(source, remaining_order(x, axes), x.is_image)


def elementwise_on_images(equation: Equation, *operands: Operand) -> Operand | None:
    """The rule for elementwise primitives."""
    if not (images := list(filter(is_image, operands))):
        return None
    order = images[0].permutation
    inverse = [order.index(axis) for axis in range(len(order))]
    sources = [transposed(x, inverse) if plain(x).ndim else x for x in operands]
    return transposed(equation.bind(*sources), order, as_image=True)


def reshaped_images(equation: Equation, x: Operand) -> Operand | None:
    """The rule for a `reshape` of the batch axes, as when folded replicas pass a convolution."""
    if not is_image(x) or equation.params["dimensions"] is not None:
        return None
    last = x.array.ndim - 1
    if [axis for axis in x.permutation if axis != last] != list(range(last)):
        return None
    channels, *spatial = x.array.shape[x.permutation.index(last) :]
    sizes = equation.params["new_sizes"]
    axis = len(sizes) - len(spatial) - 1
    if axis < 1 or tuple(sizes[axis:]) != (channels, *spatial):
        return None
    return channels_to(axis, x.source.reshape(*sizes[:axis], *spatial, channels))


def stored_results(equation: Equation, x: Operand) -> Operand | None:
    """The rule for `sin` and `cos`, which XLA takes to be cheap though they have no vector code.

    It would compute a rotary table again in each layer, and for each head.
    """
    return stored(equation.bind(x)) if plain(x).size >= _SMALLEST_STORED else None


RULES: dict[str, tuple[PrimitiveRule, ...]] = {
    "transpose": (transposes,),
    "squeeze": (squeezed_transposes,),
    "reshape": (reshaped_images,),
    "sin": (stored_results,),
    "cos": (stored_results,),
}
RULES.update((name, (elementwise_on_images,)) for name in _ELEMENTWISE.split())
