"""The instruction set that kernels are generated for."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """A CPU, in LLVM's words.

    Attributes:
        lanes: The float32 elements of a vector, or 0 if it has no vectors that kernels can use.
        registers: How many vectors it holds at once.
    """

    triple: str
    cpu: str
    features: frozenset[str]
    lanes: int
    registers: int

    @classmethod
    def of(cls, triple: str, cpu: str, features: frozenset[str]) -> "Isa":
        """Return the set with the widest vectors that these features give."""
        if {"avx512f", "avx512bw", "avx512vl"} <= features:
            return cls(triple, cpu, features, 16, 32)
        if {"avx2", "fma", "f16c"} <= features:
            return cls(triple, cpu, features, 8, 16)
        return cls(triple, cpu, features, 4 if triple.startswith(("aarch64", "arm64")) else 0, 32)

    @property
    def is_x86(self) -> bool:
        """Whether it is a 64-bit x86."""
        return self.triple.startswith("x86_64")

    @property
    def has_masks(self) -> bool:
        """Whether it can load and store a part of any vector."""
        return {"avx512bw", "avx512vl"} <= self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether it multiplies pairs of bfloat16, at twice the rate of float32."""
        return "avx512bf16" in self.features

    def __repr__(self) -> str:
        return f"Isa({self.cpu}, {self.lanes}, {self.registers}, {sorted(self.features)})"


def current() -> Isa:
    """Return the set that kernels are generated for now."""
    return host()


@functools.cache
def host() -> Isa:
    """Return this machine's."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    enabled = frozenset(name for name, is_there in features.items() if is_there)
    return Isa.of(binding.get_process_triple(), binding.get_host_cpu_name(), enabled)
