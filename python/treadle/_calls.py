"""Sends a call straight to the extension module, unless PyTorch has to know of it."""

import sys
from typing import Any

from treadle import _native
from treadle._errors import NeedsAutogradError

_MODULES = sys.modules
NATIVE = dict(vars(_native))


def call(operation: str, *arguments: object) -> Any:
    """The dispatcher would take longer than a small call does, so most calls go around it."""
    torch = _MODULES.get("torch")
    if torch is None or not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()  # modes, which must see every operator
    ):
        try:
            return NATIVE[operation](*arguments)
        except NeedsAutogradError:
            pass

    import treadle.torch

    return treadle.torch.dispatch(operation, arguments)
