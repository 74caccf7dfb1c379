"""Kernels that are generated from Python with llvmlite, and that XLA calls through its FFI.

| Module | Job |
|---|---|
| `builder`, `vectors` | The little language that kernels are written in |
| `isa` | What the CPU can do |
| `ffi`, `pool` | Being called by XLA, and sharing tasks with its threads |
| `library` | Compiling and linking, and calling a kernel from JAX code |
| The others | One family of kernels each |

Sizes are operands, so a kernel is compiled once for all shapes. llvmlite is imported only then.
"""
