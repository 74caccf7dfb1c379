"""Walking from a body to all that it runs."""

from popxl.core.ir import Body
from popxl.errors import PopartError

# JAX lowers nested graphs by recursion. A level takes up to 26 of the 1000 frames Python allows.
MAX_NESTING = 32


def callees_first(*roots: Body) -> list[Body]:
    """Return `roots` and every body they run, each once and after all of its callees.

    Raises:
        PopartError: If a body runs itself, or bodies nest more than `MAX_NESTING` deep.
    """
    depths: dict[Body, int] = {}
    path = {root: iter(root.callees) for root in roots}
    while path:
        body = next(reversed(path))
        callee = next(path[body], None)
        if callee is None:
            del path[body]
            depths[body] = max((depths[inner] + 1 for inner in body.callees), default=0)
            if depths[body] > MAX_NESTING:
                raise PopartError(
                    f"Graphs nest more than {MAX_NESTING} deep below {body}, which is the limit. "
                    "Call them one after another, or use `ops.repeat`."
                )
        elif callee in path:
            raise PopartError(
                f"Recursion is not supported: {callee} calls itself through "
                f"{body.callees[callee]}. Use `ops.repeat` for a loop."
            )
        elif callee not in depths:
            path[callee] = iter(callee.callees)
    return list(depths)
