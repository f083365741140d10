"""Puts `treadle.compat.flash_attn` and its submodules in this module's place."""

import importlib
import pkgutil
import sys

from treadle.compat import flash_attn

for _module in pkgutil.walk_packages(flash_attn.__path__, f"{flash_attn.__name__}."):
    _alias = _module.name.removeprefix("treadle.compat.")
    sys.modules[_alias] = importlib.import_module(_module.name)
sys.modules[__name__] = flash_attn
