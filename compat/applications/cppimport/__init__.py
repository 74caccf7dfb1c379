"""Takes the place of `cppimport` for programs that carry C++ ops. It compiles nothing.

After `import cppimport.import_hook`, importing `<name>.cpp` gives a Python module that stands in
for it. To port an op of your own, write `<name>.py` beside it, with a factory that calls `add_op`.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from popxl import context

__all__ = ["add_op"]

# Errors and listings name the program's line, not that of a stand-in.
context._LIBRARY_FOLDERS.append(os.path.dirname(__file__) + os.sep)


def add_op(
    graph: Any, inputs: Mapping[int, str], outputs: Mapping[int, str], function: Callable[..., Any]
) -> Any:
    """Do what the factory of a C++ op does, and return what it returns.

    Args:
        graph: The factory's first argument.
        inputs: Its second, the id of the tensor at each input index.
        outputs: Its third, the id for the result at each output index.
        function: Takes the inputs as Tensors and adds one op, as a `popxl.custom_op` does.
    """
    return graph.add_op(function, inputs, outputs)
