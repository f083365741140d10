"""What a module computes, in a form that `match` can take apart.

Models that share Llama's class and layer names also scale, clamp or thin out their values. So a
layer is known by what its forward computes, and never by its names.
"""

import copy
from typing import Any

from torch import fx, nn


class _ChildrenAsLeaves(fx.Tracer):  # type: ignore[misc]
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def formula(module: nn.Module) -> Any:
    """What a module of one input, "x", returns; or None if that is no plain formula.

    A step is a list, [function or ".method" or child's name, *arguments, *(keyword, argument)], and
    a parameter is [its name].
    """
    try:
        nodes = list(_ChildrenAsLeaves().trace(copy.copy(module)).nodes)
    except Exception:  # tracing runs the model's own code, which may raise anything
        return None
    # A step whose result is unused works in place.
    if any(not node.users or node.op == "placeholder" for node in nodes[1:-1]):
        return None

    def term(node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node.op == "placeholder":
            return "x"
        function = f".{node.target}" if node.op == "call_method" else node.target
        return [function, *map(term, node.args), *node.kwargs.items()]

    return term(nodes[-1].args[0])
