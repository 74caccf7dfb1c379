"""The arithmetic of a window that slides over the spatial axes of `(N, C, spatial...)`."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from popxl.core.ir import Value
from popxl.core.op import Shape
from popxl.errors import PopartError
from popxl.ops._shared.numbers import as_ints

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]


class Window(NamedTuple):
    """How a kernel moves along one axis, which is padded by `before` and `after`."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """The distance that the kernel covers."""
        return self.dilation * (self.size - 1) + 1

    def steps(self, length: int) -> int:
        """Return how many positions the kernel takes on an axis of `length`."""
        return max((self.before + length + self.after - self.span) // self.stride + 1, 0)

    def padded_by(self, pad_type: str, length: int) -> "Window":
        """Return this window with the padding that `pad_type` asks for."""
        if pad_type == "not_set":
            return self
        last_start = (length - 1) // self.stride * self.stride
        total = 0 if pad_type == "valid" else max(last_start + self.span - length, 0)
        return self.padded_evenly(total, odd_one_first=pad_type == "same_lower")

    def padded_evenly(self, total: int, odd_one_first: bool) -> "Window":
        """Return this window with a padding of `total`, split between the two ends."""
        before = (total + odd_one_first) // 2
        return self._replace(before=before, after=total - before)


def filled(name: str, entries: Iterable[int] | None, count: int, neutral: int) -> Shape:
    """Return `entries`, cut or filled with `neutral` to a length of `count`."""
    given = () if entries is None else as_ints(name, entries)
    return (given + (neutral,) * count)[:count]


def make_windows(
    sizes: Shape,
    stride: Iterable[int] | None,
    dilation: Iterable[int] | None,
    padding: Iterable[int] | None,
) -> tuple[Window, ...]:
    """Return a window for each of `sizes`. `padding` is all the starts, then all the ends."""
    n = len(sizes)
    stride, dilation = filled("stride", stride, n, 1), filled("dilation", dilation, n, 1)
    if min(sizes + stride + dilation) < 1:
        raise PopartError(
            f"The kernel {sizes}, `stride` {stride} and `dilation` {dilation} must be positive."
        )
    padding = filled("padding", padding, 2 * n, 0)
    return tuple(map(Window, sizes, stride, dilation, padding[:n], padding[n:]))


def steps(windows: Sequence[Window], lengths: Shape) -> Shape:
    """Return how many positions the kernel takes along each spatial axis."""
    return tuple(map(Window.steps, windows, lengths))


def require_fit(t: Value, windows: Sequence[Window]) -> None:
    """The kernel must fit into the padded input at least once."""
    if 0 in steps(windows, t.shape[2:]):
        spans = tuple(window.span for window in windows)
        raise PopartError(f"the kernel covers {spans}, more than {t} and its padding. Pad it more.")
