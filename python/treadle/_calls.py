"""Sends a call straight to the extension module, unless PyTorch has to know of it."""

import sys
from collections.abc import Callable
from typing import Any

from treadle import _native
from treadle._errors import NeedsAutogradError

_MODULES = sys.modules
NATIVE = dict(vars(_native))


def _found_at_first_use(name: str, in_torch: str) -> Callable[[], object]:
    """Replaces itself with PyTorch's function, which takes less time than looking it up."""

    def find() -> object:
        function = globals()[name] = getattr(_MODULES["torch"]._C, in_torch)
        return function()

    return find


_is_autocast = _found_at_first_use("_is_autocast", "_is_any_autocast_enabled")
_count_modes = _found_at_first_use("_count_modes", "_len_torch_dispatch_stack")


def call(operation: str, *arguments: object) -> Any:
    """Autocast and a compiler show at once, and a gradient when the arrays are read.

    Dispatch modes, such as a tracer's or selective checkpointing's, must see every operation.
    """
    torch = _MODULES.get("torch")
    if torch is None or not (
        torch.compiler.is_dynamo_compiling() or _is_autocast() or _count_modes()
    ):
        try:
            return NATIVE[operation](*arguments)
        except NeedsAutogradError:
            pass

    import treadle.torch

    return treadle.torch._dispatch.dispatch(operation, arguments)
