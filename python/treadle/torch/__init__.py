"""Treadle's operations as PyTorch operators, in `torch.ops.treadle`.

A call comes here by itself when autograd, autocast or a compiler has to see it. Import this module
only to load an exported program that holds these operators.
"""

from treadle.torch import _dispatch as _dispatch

__all__: list[str] = []
