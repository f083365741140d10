"""Other libraries' interfaces: `flash_attn`, `sdpa`, `exllamav3` and `fast_hadamard_transform`."""

import importlib
import sys
from pathlib import Path

from treadle._errors import Error

__all__ = ["install"]

# Holds a module named flash_attn and its version metadata. Processes that `multiprocessing` spawns
# inherit `sys.path`, so they find both too. A wheel would leave out a folder named *.dist-info.
_SITE = str(Path(__file__).with_name("_site"))


def install() -> None:
    """Makes `flash_attn`, its submodules and its version metadata resolve to Treadle's.

    Call it before importing anything that looks for flash-attn. Calling it again changes nothing.
    """
    present = sys.modules.get("flash_attn")
    if present is not None and present.__name__ != f"{__name__}.flash_attn":
        raise Error("install: another flash_attn has been imported already; call install() first")
    sys.path[:] = [_SITE, *(folder for folder in sys.path if folder != _SITE)]
    importlib.import_module("flash_attn")
