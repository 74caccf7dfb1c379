"""The variables of a decoder, and filling them from the model's files."""

import re
from typing import Any

import jax

import popxl
from popxl import Tensor, ops
from popxl_models import _quantized
from popxl_models._config import Config
from popxl_models._files import ModelFiles
from popxl_models._layers import Dense, Embedding, Head, Linear, Packed
from popxl_models._settings import InputError, listed
from popxl_models._sharding import INPUTS, OUTPUTS, split_axes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
IN_A_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<role>.*)")
DTYPES = {"float32": popxl.float32, "bfloat16": popxl.bfloat16, "float16": popxl.float16}
STORED_DTYPES = {"BF16": popxl.bfloat16, "F16": popxl.float16, "F32": popxl.float32}
STORED_DTYPES |= {"F64": popxl.float32}
BITS = {"int8": 8, "int4": 4}
HEAD_BITS = 8  # The head's errors reach the scores undamped.


class Weights:
    """Makes the layers that a decoder asks for, and remembers which stored tensors they need."""

    def __init__(
        self,
        files: ModelFiles,
        config: Config,
        dtype: Any,
        quantize: Any,
        split: bool,
        remote: bool,
        progress: bool,
    ) -> None:
        if dtype not in [None, *DTYPES, *DTYPES.values()]:
            raise InputError(f"`dtype` must be one of {', '.join(DTYPES)}, not {dtype!r}.")
        if quantize not in [None, *BITS]:
            raise InputError(f"`quantize` must be None, 'int8' or 'int4', not {quantize!r}.")
        self.dtype = DTYPES.get(dtype, dtype) or _lossless_dtype(files)
        self._files, self._config, self._bits = files, config, BITS.get(quantize)
        self._progress, self._replicas = progress, popxl.gir().replication_factor
        self._axes = split_axes(config, self._replicas if split else 1)
        self.is_split = bool(self._axes)

        self._shapes: dict[str, tuple[int, ...]] = {}  # Of every stored tensor that is needed.
        self._variables: dict[str, Tensor] = {}  # Those that hold one as it is, by its name.
        self._plans: list[_quantized.Plan] = []
        self._remote, self._buffers = remote, dict[str, popxl.RemoteBuffer]()  # By role.

    def parts(self, layer: str) -> int:
        """Return over how many replicas a layer such as "k_proj" is split."""
        return self._replicas if layer in self._axes else 1

    def vector(self, name: str, size: int) -> Tensor:
        """Return a gain or a bias, in float32."""
        return self._variable(name, (size,), popxl.float32)

    def linear(self, prefix: str, inputs: int, **outputs: int) -> Linear:
        """Return projections of the same input, given the width of each by its name."""
        shapes = {f"{prefix}.{name}.weight": (width, inputs) for name, width in outputs.items()}
        biased = [name for name in outputs if name in self._config.biased]
        biases = {name: self.vector(f"{prefix}.{name}.bias", outputs[name]) for name in biased}
        is_partial = self._axes.get(next(iter(outputs))) == INPUTS
        return Linear([*outputs], self._matrices(shapes, self._bits), biases, is_partial)

    def tables(self) -> tuple[Embedding, Head]:
        """Return the embedding and the head. Only the head is quantised: the other is looked up."""
        shape, is_split = (
            (self._config.vocab_size, self._config.hidden_size),
            "lm_head" in self._axes,
        )
        embedding, head = self._files.tables(EMBEDDING, HEAD, self._config.tie_word_embeddings)
        table = self._variable(embedding, shape, self.dtype)
        matrices = self._matrices({head: shape}, self._bits and HEAD_BITS)
        return Embedding(table, is_split), Head(matrices, is_split)

    def _matrices(self, shapes: dict[str, tuple[int, int]], bits: int | None) -> Dense | Packed:
        if not bits:
            return Dense(
                [self._variable(name, shape, self.dtype) for name, shape in shapes.items()]
            )
        self._shapes |= shapes
        first = next(iter(shapes))
        axis = self._axis(first)
        parts = 1 if axis is None else self._replicas
        own = [self._own_shape(name, shape) for name, shape in shapes.items()]
        widths, inputs = [shape[OUTPUTS] for shape in own], own[0][INPUTS]
        specs = _quantized.specs(inputs, sum(widths), bits)
        codes, scales = (
            self._declare(f"{first}.{kind}", *spec, parts) for kind, spec in specs.items()
        )
        packed = Packed(codes, scales, widths, _quantized.padding(inputs))
        self._plans.append(_quantized.Plan(packed, [*shapes], bits, axis, parts))
        return packed

    def _variable(self, name: str, shape: tuple[int, ...], dtype: popxl.dtype) -> Tensor:
        if name not in self._variables:
            self._shapes[name] = shape
            parts = 1 if self._axis(name) is None else self._replicas
            self._variables[name] = self._declare(name, self._own_shape(name, shape), dtype, parts)
        return self._variables[name]

    def _declare(self, name: str, shape: tuple[int, ...], dtype: popxl.dtype, parts: int) -> Tensor:
        """Add an empty variable. With several `parts`, each replica has its own of that shape."""
        options: dict[str, Any] = {"shape": shape, "dtype": dtype, "name": name}
        if parts > 1:
            grouping = popxl.gir().replica_grouping(group_size=1)
            options |= {"shape": (parts, *shape), "replica_grouping": grouping}
        if not (self._remote and (found := IN_A_LAYER.search(name))):
            return popxl.variable(**options)
        if (role := found["role"]) not in self._buffers:
            self._buffers[role] = popxl.remote_buffer(shape, dtype, self._config.num_hidden_layers)
        return popxl.remote_variable(None, self._buffers[role], int(found["layer"]), **options)

    def loaded(self, like: Any, layer: Tensor) -> Any:
        """Return the weights of `layer`, in a nest `like` that of another's remote variables."""

        def load(leaf: Any) -> Any:
            found = isinstance(leaf, Tensor) and IN_A_LAYER.search(leaf.name)
            return ops.remote_load(self._buffers[found["role"]], layer) if found else leaf

        return jax.tree.map(load, like)

    def _axis(self, name: str) -> int | None:
        *_, layer, kind = name.split(".")
        axis = self._axes.get(layer)
        return None if (kind, axis) == ("bias", INPUTS) else axis

    def _own_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = self._axis(name)
        return tuple(size // self._replicas if i == axis else size for i, size in enumerate(shape))

    def check(self) -> None:
        """Raise unless the files hold just the tensors that were asked for."""
        stored = self._files.tensors
        present = [stored[name] for name in self._shapes if name in stored]
        others = [name for name in stored if name not in self._shapes]
        problems = {
            "it lacks": [name for name in self._shapes if name not in stored],
            "it also has": [x for x in others if x != HEAD and not x.endswith("inv_freq")],
            "it has": [
                f"{t.name} of shape {t.shape} in place of {self._shapes[t.name]}"
                for t in present
                if t.shape != self._shapes[t.name]
            ],
            "floats are needed for": [
                f"{t.name} ({t.dtype})" for t in present if t.dtype not in STORED_DTYPES
            ],
        }
        for problem, names in problems.items():
            if names:
                where = self._files.checkpoint
                raise InputError(
                    f"{where} does not fit its config.json: {problem} {listed(names)}."
                )

    def load(self, session: popxl.Session) -> None:
        """Fill every variable."""
        variables = self._variables
        try:
            session.load_variables(
                self._files.checkpoint,
                strict=False,
                rename=lambda name: variables[name].name if name in variables else None,
                convert=True,
                split_axes={t.name: self._axis(name) for name, t in variables.items()},
                mmap=True,
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        if self._plans:
            _quantized.load(session, self._files, self._plans, self._progress)


def _lossless_dtype(files: ModelFiles) -> popxl.dtype:
    """Return the narrowest type that holds every stored matrix. Vectors are always float32."""
    found = {STORED_DTYPES.get(t.dtype) for t in files.tensors.values() if len(t.shape) == 2}
    return (found.pop() if len(found) == 1 else None) or popxl.float32
