"""Treadle's operations as PyTorch operators, in `torch.ops.treadle`.

A call comes here by itself when autograd, autocast or a compiler has to see it. Import this module
only to load an exported program that holds these operators. `dispatch` is for Treadle's own use.
"""

from treadle.torch._dispatch import dispatch

__all__ = ["dispatch"]
