"""The base class of objects that build a graph."""

from typing import Any


class Module:
    """A graph-building function with state: `build` can keep the inputs it adds as attributes.

    Pass an instance to `Ir.create_graph`, or call it to add its ops to the current graph.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `build` in the current graph."""
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add this module's ops and return their results. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")
