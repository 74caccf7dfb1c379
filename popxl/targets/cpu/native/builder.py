"""A typed builder of LLVM code, in which a kernel reads as a loop nest.

    def scale(x: Pointer, length: Value, factor: Value) -> None:
        for i in loop(0, length):
            x[i] = x[i] * factor

Python runs such a function once, and each operator adds an instruction. So `loop` and `when` make
control flow of the kernel, whereas `for` over a `range` and `if` decide what code it gets.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from popxl.targets.cpu.native.isa import Isa

BOOL, BYTE, INDEX, FLOAT = map(np.dtype, (bool, np.uint8, np.int64, np.float32))
_CACHE_LINE = 64


class Module:
    """The code of one kernel while it is being written.

    Attributes:
        ir: llvmlite's module of that name.
        at: Where the next instruction goes.
    """

    def __init__(self, isa: Isa) -> None:
        from llvmlite import ir

        self.isa, self.ir, self.llvm = isa, ir, ir.Module()
        self.at: Any = None
        self.routines: dict[object, Any] = {}

    @contextlib.contextmanager
    def written(self) -> Iterator[None]:
        """Let the block add to this module."""
        token = _module.set(self)
        try:
            yield
        finally:
            _module.reset(token)

    @contextlib.contextmanager
    def function(self, name: str, params: Sequence[Any], result: Any = None) -> Iterator[Any]:
        """Let the block write a function. Unless that returns itself, it returns 0 at its end."""
        ir, outer = self.ir, self.at
        function = ir.Function(self.llvm, ir.FunctionType(result or ir.VoidType(), params), name)
        function.attributes.add("nounwind")
        self.at = ir.IRBuilder(function.append_basic_block())
        yield function
        self.at.ret(result(None)) if result else self.at.ret_void()
        self.at = outer

    def type_of(self, dtype: np.dtype, lanes: int = 0) -> Any:
        """Return LLVM's type for a scalar, or with `lanes` for a vector."""
        ir = self.ir
        if dtype.kind == "f":
            scalar = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
        else:
            scalar = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
        return ir.VectorType(scalar, lanes) if lanes else scalar


_module: ContextVar[Module] = ContextVar("module")
module = _module.get


def _operator(on_floats: str | None, on_signed: str, on_unsigned: str = "") -> Any:
    def apply(left: Any, right: Any) -> Value:
        left, right = alike(left, right)
        by_kind = {"f": on_floats, "i": on_signed}.get(left.dtype.kind, on_unsigned or on_signed)
        assert by_kind, f"{left.dtype} has no such operator."
        return left.like(getattr(module().at, by_kind)(left.llvm, right.llvm))

    return apply, lambda right, left: apply(left, right)


def _comparison(sign: str) -> Any:
    def compare(left: Value, right: Any) -> Value:
        (left, right), at = alike(left, right), module().at
        on_floats = at.fcmp_unordered if sign == "!=" else at.fcmp_ordered
        emit = {"f": on_floats, "i": at.icmp_signed}.get(left.dtype.kind, at.icmp_unsigned)
        return Value(emit(sign, left.llvm, right.llvm), BOOL, left.lanes)

    return compare


class Value:
    """A scalar or a vector. An operator takes Python's numbers too, and spreads a scalar.

    `//` and `%` round towards zero.
    """

    def __init__(self, llvm: Any, dtype: np.dtype, lanes: int = 0) -> None:
        self.llvm, self.dtype, self.lanes = llvm, dtype, lanes

    __add__, __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub")
    __mul__, __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", "")
    __floordiv__, __rfloordiv__ = _operator(None, "sdiv", "udiv")
    __mod__, __rmod__ = _operator(None, "srem", "urem")
    __and__, __rand__ = _operator(None, "and_")
    __or__, __ror__ = _operator(None, "or_")
    __xor__, __rxor__ = _operator(None, "xor")
    __lshift__, __rlshift__ = _operator(None, "shl")
    __rshift__, __rrshift__ = _operator(None, "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __invert__(self) -> Value:
        return self.like(module().at.not_(self.llvm))

    def __neg__(self) -> Value:
        at = module().at
        return self.like(at.fneg(self.llvm) if self.dtype.kind == "f" else at.neg(self.llvm))

    def __bool__(self) -> bool:
        raise TypeError("It is known only when the kernel runs. Use `when` or `select`.")

    def __getitem__(self, lane: int) -> Value:
        return Value(module().at.extract_element(self.llvm, constant(lane).llvm), self.dtype)

    def like(self, llvm: Any) -> Value:
        """Return another value of this type."""
        return Value(llvm, self.dtype, self.lanes)

    def to(self, dtype: DTypeLike) -> Value:
        """Return the same numbers in another type, as `astype` does."""
        old, new, at = self.dtype, np.dtype(dtype), module().at
        wanted, is_signed = module().type_of(new, self.lanes), "i" in (old.kind, new.kind)
        if wanted == self.llvm.type:
            return Value(self.llvm, new, self.lanes)
        if old.kind == new.kind == "f":
            convert = at.fpext if new.itemsize > old.itemsize else at.fptrunc
        elif new.kind == "f":
            convert = at.sitofp if is_signed else at.uitofp
        elif old.kind == "f":
            convert = at.fptosi if is_signed else at.fptoui
        elif new.itemsize < old.itemsize:
            convert = at.trunc
        else:
            convert = at.sext if old.kind == "i" else at.zext
        return Value(convert(self.llvm, wanted), new, self.lanes)

    def view(self, dtype: DTypeLike) -> Value:
        """Return the same bits as another type, in as many lanes as they fill."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return Value(module().at.bitcast(self.llvm, module().type_of(new, lanes)), new, lanes)

    def spread(self, lanes: int) -> Value:
        """Return a scalar in every lane of a vector."""
        if self.lanes or not lanes:
            return self
        empty = module().type_of(self.dtype, 1)(module().ir.Undefined)
        one = Value(module().at.insert_element(empty, self.llvm, constant(0).llvm), self.dtype, 1)
        return shuffle(one, one, [0] * lanes)


Number = Value | float


def constant(number: Any, dtype: DTypeLike = INDEX, lanes: int = 0) -> Value:
    """Return a number, the same in every lane, or a vector of several."""
    dtype, lanes = np.dtype(dtype), lanes or (len(number) if np.ndim(number) else 0)
    data = np.broadcast_to(np.asarray(number).astype(dtype), (lanes,) if lanes else ())
    return Value(module().type_of(dtype, lanes)(data.tolist()), dtype, lanes)


def alike(*operands: Number) -> list[Value]:
    """Return the operands as values of one type, and of as many lanes as any has."""
    values = [x for x in operands if isinstance(x, Value)]
    dtype, lanes = values[0].dtype if values else INDEX, max((x.lanes for x in values), default=0)
    assert all(x.dtype == dtype and x.lanes in (0, lanes) for x in values), "The types differ."
    return [
        x.spread(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands
    ]


def select(condition: Value, chosen: Number, otherwise: Number) -> Value:
    """Return `chosen` where `condition` holds."""
    one, other = (x.spread(condition.lanes) for x in alike(chosen, otherwise))
    return one.like(module().at.select(condition.llvm, one.llvm, other.llvm))


def least(one: Number, other: Number) -> Value:
    """Return the lesser, or `other` if either is NaN."""
    one, other = alike(one, other)
    return select(one < other, one, other)


def greatest(one: Number, other: Number) -> Value:
    """Return the greater, or `other` if either is NaN."""
    one, other = alike(one, other)
    return select(one > other, one, other)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Return these lanes of two vectors that are laid end to end."""
    chosen = module().at.shuffle_vector(first.llvm, second.llvm, constant(lanes, np.int32).llvm)
    return Value(chosen, first.dtype, len(lanes))


def call(name: str, like: Value | None, *arguments: Value | Pointer) -> Any:
    """Call an intrinsic or a function of the process, whose result has the type of `like`."""
    code = module()
    if name not in code.llvm.globals:
        result = code.ir.VoidType() if like is None else like.llvm.type
        types = [argument.llvm.type for argument in arguments]
        code.ir.Function(code.llvm, code.ir.FunctionType(result, types), name)
    result = code.at.call(code.llvm.globals[name], [argument.llvm for argument in arguments])
    return None if like is None else like.like(result)


def call_address(address: Value, *arguments: Value | Pointer) -> Value:
    """Call the function at an address, and return the word that it gives, if it gives one."""
    code = module()
    typed = code.ir.FunctionType(code.type_of(INDEX), [x.llvm.type for x in arguments])
    function = code.at.inttoptr(address.llvm, typed.as_pointer())
    return Value(code.at.call(function, [x.llvm for x in arguments]), INDEX)


def address_of(function: Any) -> Pointer:
    """Return where one of the module's functions or globals lies."""
    return Pointer(
        module().ir.FormattedConstant(module().ir.PointerType(), function.get_reference())
    )


class Pointer:
    """The address of an element. Sums and subscripts count elements, of any alignment."""

    def __init__(self, llvm: Any, dtype: DTypeLike = BYTE) -> None:
        self.llvm, self.dtype = llvm, np.dtype(dtype)

    @classmethod
    def at(cls, address: Value, dtype: DTypeLike = BYTE) -> Pointer:
        """Return the pointer whose address is an integer."""
        return cls(module().at.inttoptr(address.llvm, module().ir.PointerType()), dtype)

    @property
    def address(self) -> Value:
        """It as an integer."""
        return Value(module().at.ptrtoint(self.llvm, module().type_of(INDEX)), INDEX)

    def of(self, dtype: DTypeLike) -> Pointer:
        """Return the same address for elements of another type."""
        return Pointer(self.llvm, dtype)

    def __add__(self, elements: Number) -> Pointer:
        if isinstance(elements, int) and not elements:
            return self
        (index,), code = alike(elements), module()
        moved = code.at.gep(self.llvm, [index.llvm], source_etype=code.type_of(self.dtype))
        moved.type = self.llvm.type
        return Pointer(moved, self.dtype)

    def __getitem__(self, index: Number) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Number, value: Number) -> None:
        (self + index).store(value if isinstance(value, Value) else constant(value, self.dtype))

    def load(self, lanes: int = 0, count: Value | None = None) -> Value:
        """Return an element or a vector. With `count`, the lanes from there on are not read."""
        if count is not None and module().isa.has_masks:
            nothing = constant(0, self.dtype, lanes)
            return call(_masked("load", nothing), nothing, self, _first(count, lanes), nothing)
        if count is not None:
            staged = array(self.dtype, lanes)
            staged.store(constant(0, self.dtype, lanes))
            staged.copy_from(self, greatest(least(count, lanes), 0))
            return staged.load(lanes)
        loaded = module().at.load(self.llvm, align=1, typ=module().type_of(self.dtype, lanes))
        return Value(loaded, self.dtype, lanes)

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write an element or a vector. With `count`, the lanes from there on are not written."""
        assert value.dtype == self.dtype, f"{value.dtype} is stored as {self.dtype}."
        if count is None:
            module().at.store(value.llvm, self.llvm, align=1)
        elif module().isa.has_masks:
            call(_masked("store", value), None, value, self, _first(count, value.lanes))
        else:
            (staged := array(self.dtype, value.lanes)).store(value)
            self.copy_from(staged, greatest(least(count, value.lanes), 0))

    def pointer(self, dtype: DTypeLike = BYTE) -> Pointer:
        """Return the pointer that is stored here."""
        return Pointer(module().at.load(self.llvm, align=1, typ=self.llvm.type), dtype)

    def copy_from(self, source: Pointer, elements: Number) -> None:
        """Copy elements that lie elsewhere."""
        size = alike(elements)[0] * self.dtype.itemsize
        call("llvm.memcpy.p0.p0.i64", None, self, source, size, constant(False, BOOL))

    def clear(self, elements: Number) -> None:
        """Set elements to 0."""
        size = alike(elements)[0] * self.dtype.itemsize
        call("llvm.memset.p0.i64", None, self, constant(0, BYTE), size, constant(False, BOOL))

    def prefetch(self, is_for_later: bool = False) -> None:
        """Ask for its cache line, in the nearest cache or in the next. Any address will do."""
        settings = 0, 2 if is_for_later else 3, 1
        call("llvm.prefetch.p0", None, self, *(constant(n, np.int32) for n in settings))


def _masked(access: str, like: Value) -> str:
    kind = "f" if like.dtype.kind == "f" else "i"
    return f"llvm.masked.{access}.v{like.lanes}{kind}{8 * like.dtype.itemsize}.p0"


def _first(count: Value, lanes: int) -> Value:
    """Return the mask of the first `count` lanes."""
    count = greatest(least(count, lanes), 0).to(np.int16)
    return constant(range(lanes), np.int16) < count


def array(dtype: DTypeLike, size: int) -> Pointer:
    """Return room on the stack, which lasts until the function returns."""
    code = module()
    with code.at.goto_entry_block():
        code.at.position_at_start(code.at.block)
        room = code.at.alloca(code.ir.ArrayType(code.type_of(np.dtype(dtype)), size))
    room.align, room.type = _CACHE_LINE, code.ir.PointerType()
    return Pointer(room, dtype)


class Variable:
    """A value that a loop or a branch may assign. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._room, self._lanes = array(first.dtype, first.lanes or 1), first.lanes
        self.value = first

    @property
    def value(self) -> Value:
        """What it holds now."""
        return self._room.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._room.store(new)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Run the block for as long as `condition` holds before it."""
    at = module().at
    test, body, end = (at.append_basic_block() for _ in range(3))
    at.branch(test)
    at.position_at_end(test)
    at.cbranch(condition().llvm, body, end)
    at.position_at_end(body)
    yield
    at.branch(test)
    at.position_at_end(end)


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """Count upwards, as `range` does."""
    counter = Variable(alike(start)[0])
    with repeat_while(lambda: counter.value < stop):
        yield (index := counter.value)
        counter.value = index + step


def when(condition: Value) -> contextlib.AbstractContextManager[object]:
    """Run the block only if `condition` holds."""
    return module().at.if_then(condition.llvm)


def routine(write: Callable[..., None]) -> Callable[..., None]:
    """Make a function's code exist once, and not once for each call.

    Its positional arguments are values and pointers. Keywords are known as it is written.
    """

    @functools.wraps(write)
    def add_call(*arguments: Number | Pointer, **static: Any) -> None:
        code = module()
        operands = [x if isinstance(x, Pointer) else alike(x)[0] for x in arguments]
        key = write, *[x.dtype for x in operands], *static.items()
        if key not in code.routines:
            name, types = (
                f"{write.__name__}.{len(code.llvm.globals)}",
                [x.llvm.type for x in operands],
            )
            with code.function(name, types) as code.routines[key]:
                code.routines[key].linkage = "internal"
                code.routines[key].attributes.add("noinline")
                params = zip(operands, code.routines[key].args, strict=True)
                write(
                    *(
                        x.like(p) if isinstance(x, Value) else Pointer(p, x.dtype)
                        for x, p in params
                    ),
                    **static,
                )
        code.at.call(code.routines[key], [x.llvm for x in operands])

    return add_call
