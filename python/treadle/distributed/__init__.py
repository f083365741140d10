"""Attention over sequences that are sharded across the ranks of a `torch.distributed` group.

docs/distributed.md is the manual. `_attention` checks a call and joins it to autograd. Its methods
are `_ring` and `_heads`, which take a `_call.Call`. `_layouts` says which tokens a rank holds, and
`_ranks` is all that talks to other ranks.
"""

from treadle.distributed._attention import attention
from treadle.distributed._layouts import gather, shard

__all__ = ["attention", "gather", "shard"]
