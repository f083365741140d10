"""One ragged batch in each layout that a call may have: packed, padded or paged.

    batch = Batch.of(queries=1, keys=[300, 0, 17], heads=8, kv_heads=2)
    check(device, **batch.stored("int4", "int8 rotated").paged(16), causal=True)

Every byte that a layout does not use is 0xff, which is NaN in each float type.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import attention_harness
from attention_harness import inputs, offsets
from treadle import QuantizedKV, reference

check = partial(attention_harness.check, on_host=True)

# Page ids for the entries of a table that nothing may read.
GARBAGE = np.array([-1, -(2**31), 2**31 - 1, 1 << 24], np.int32)


def stored(x, storage):
    """`x` as "plain", "int8", "int4" or "fp8", perhaps followed by "rotated" or "per-tensor"."""
    name, *traits = storage.split()
    if name == "plain":
        return x
    scale = 0.013 if "per-tensor" in traits else None
    return reference.quantize(x, name, rotated="rotated" in traits, scale=scale)


def relaid(x, change):
    """Applies `change` to an array, or to the values and the groups' scales of a `QuantizedKV`."""
    if not isinstance(x, QuantizedKV):
        return change(x)
    scales = change(x.scales) if x.scales.dtype == np.float16 else x.scales
    return replace(x, values=change(x.values), scales=scales)


def unused(shape, dtype):
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = 0xFF
    return array


def _scattered(x, outer, index, kept=slice(None)):
    """An array [*outer, heads, channels] with the `kept` rows of the packed `x` at `index`."""

    def scatter(rows):
        array = unused((*outer, *rows.shape[1:]), rows.dtype)
        array[tuple(axis[kept] for axis in index)] = rows[kept]
        return array

    return relaid(x, scatter)


def _owners(counts):
    """For each row of a packed batch: its sequence, and its place in that."""
    sequences = np.repeat(np.arange(len(counts)), counts)
    return sequences, np.arange(len(sequences)) - offsets(counts)[sequences]


def _rows_of(counts, sequences):
    starts = offsets(counts)
    return np.concatenate([np.arange(starts[b], starts[b + 1]) for b in sequences])


@dataclass(frozen=True)
class Batch:
    """Packed q, k and v, and each sequence's numbers of queries and keys."""

    q: np.ndarray
    k: np.ndarray | QuantizedKV
    v: np.ndarray | QuantizedKV
    queries: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, queries, keys, head_dim=64, dtype="float16", *, heads=8, kv_heads=2, **more):
        """Seeded. Either count may be one for all sequences. Takes the options of `inputs`."""
        queries, keys = (x.astype(np.int32) for x in np.broadcast_arrays(queries, keys))
        sizes = int(queries.sum()), int(keys.sum()), head_dim, dtype
        return cls(
            *inputs(*sizes, batch=None, heads=heads, kv_heads=kv_heads, **more), queries, keys
        )

    def stored(self, k_storage, v_storage=None):
        return replace(self, k=stored(self.k, k_storage), v=stored(self.v, v_storage or k_storage))

    def query_rows(self, sequences):
        return _rows_of(self.queries, sequences)

    def select(self, sequences):
        """The batch of these sequences, in this order."""
        keys = _rows_of(self.keys, sequences)
        k, v = (relaid(x, lambda rows: rows[keys]) for x in (self.k, self.v))
        q = self.q[self.query_rows(sequences)]
        return Batch(q, k, v, self.queries[sequences], self.keys[sequences])

    # Each layout gives the keyword arguments of a call.

    def packed(self):
        return {"k": self.k, "v": self.v, "cu_seqlens_k": offsets(self.keys), **self._packed_q()}

    def padded(self, spare_rows=3):
        outer = len(self.keys), self.keys.max() + spare_rows
        k, v = (_scattered(x, outer, _owners(self.keys)) for x in (self.k, self.v))
        return {"k": k, "v": v, "kv_lengths": self.keys.copy(), **self._padded_q()}

    def paged(self, page_size, *, packed=False, kv_starts=None, seed=0):
        """Shuffled pages, a few of them unused. Keys before `kv_starts` are left out of them."""
        random = np.random.default_rng(seed)
        sequences, keys = _owners(self.keys)
        kept = keys >= (0 if kv_starts is None else kv_starts[sequences])
        entries, rows = np.divmod(keys, page_size)

        table = random.choice(GARBAGE, (len(self.keys), -(-self.keys.max() // page_size) + 2))
        is_used = np.zeros(table.shape, bool)
        is_used[sequences[kept], entries[kept]] = True
        pages = is_used.sum() + 3
        table[is_used] = 1 + random.permutation(pages - 1)[2:]  # page 0 stays NaN

        index = table[sequences, entries], rows
        k, v = (_scattered(x, (pages, page_size), index, kept) for x in (self.k, self.v))
        call = {"k": k, "v": v, "page_table": table, "kv_lengths": self.keys.copy()}
        if kv_starts is not None:
            call["kv_starts"] = kv_starts
        return call | (self._packed_q() if packed else self._padded_q())

    def rows(self, out, lse):
        """Any layout's NumPy results as float32 [packed queries, heads, channels + 1]."""
        both = np.concatenate([out.astype(np.float32), lse.swapaxes(-1, -2)[..., None]], -1)
        return both if out.ndim == 3 else both[_owners(self.queries)]

    def _packed_q(self):
        return {"q": self.q, "cu_seqlens_q": offsets(self.queries)}

    def _padded_q(self):
        q = _scattered(self.q, (len(self.queries), self.queries.max()), _owners(self.queries))
        is_even = (self.queries == self.queries[0]).all()
        return {"q": q} if is_even else {"q": q, "q_lengths": self.queries.copy()}


def put(device, call):
    """((q, k, v), options) of a layout's call, on the device."""
    options = {name: x for name, x in call.items() if name not in ("q", "k", "v")}
    return attention_harness.put_call(device, [call[name] for name in "qkv"], options)
