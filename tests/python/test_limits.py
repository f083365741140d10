"""The limits of docs/limits.md that hold on every device.

Arrays with strides of 0 have any shape, and take no memory.
"""

import numpy as np
import pytest

import treadle

MOST = 2**30 - 2**16


def spread(shape, dtype="float16"):
    return np.broadcast_to(np.zeros(1, dtype), shape)


def attention(q=(1, 1, 1, 8), k=None, v=None, **options):
    return treadle.explain("attention", *map(spread, (q, k or q, v or k or q)), **options)


def paged(pages=1, page_size=1, entries=1):
    table, lengths = spread((1, entries), "int32"), spread((1,), "int32")
    return attention(k=(pages, page_size, 1, 8), page_table=table, kv_lengths=lengths)


def merge_attention(parts):
    outs, lses = [spread((1, 1, 8))] * parts, [spread((1, 1), "float32")] * parts
    return treadle.explain("merge_attention", outs, lses)


def hadamard(shape, order=None):
    return treadle.explain("hadamard", spread(shape), base=order and spread((order, order)))


def at_most(limit, plan_for, message, step=1):
    return plan_for, limit, limit + step, message.format(limit + step, limit)


def counted(plan_for, things):
    return at_most(MOST, plan_for, f"has {{}} {things}, but the limit is {{}}")


RANGE = "is {}, but must be from [01] to {}"
HEAD_SIZE = "has head size {}, but it must be from 1 to {}"
LIMITS = {
    "axes": at_most(8, lambda n: hadamard((1,) * n), "x has {} axes, but the limit is {}"),
    "bytes": at_most(2**29 - 1, lambda n: hadamard((n, 2**10, 2**10)), r"x of shape .* 2\^50"),
    "head_size": at_most(512, lambda n: attention((1, 1, 1, n)), f"q {HEAD_SIZE}"),
    "value_size": at_most(512, lambda n: attention(v=(1, 1, 1, n)), f"v {HEAD_SIZE}"),
    "sequences": counted(lambda n: attention((n, 1, 1, 8)), "sequences"),
    "queries": counted(lambda n: attention((1, n, 1, 8), (1, 1, 1, 8)), "tokens"),
    "keys": counted(lambda n: attention(k=(1, n, 1, 8)), "tokens"),
    "heads": counted(lambda n: attention((1, 1, n, 8)), "heads"),
    "pages": counted(lambda n: paged(pages=n), "pages"),
    "page_size": counted(lambda n: paged(page_size=n), "tokens in a page"),
    "paged_keys": at_most(MOST, lambda n: paged(1, 16, n // 16), "{} tokens for each.* {}", 16),
    "q_offset": at_most(MOST, lambda n: attention(q_offset=n), f"q_offset {RANGE}"),
    "k_offset": at_most(MOST, lambda n: attention(k_offset=n), f"k_offset {RANGE}"),
    "num_splits": at_most(128, lambda n: attention(num_splits=n), f"num_splits {RANGE}"),
    "parts": at_most(32, merge_attention, "there are {} parts, but there must be from 1 to {}"),
    "block": at_most(32768, lambda n: hadamard((n,)), f"which {RANGE}", 32768),
    "order": at_most(172, lambda n: hadamard((n,), n), r"base has shape \[{},.* order 1 to {}"),
}


@pytest.mark.parametrize(("plan", "largest", "too_large", "message"), LIMITS.values(), ids=LIMITS)
def test_the_largest_call_is_planned_and_the_next_refused(plan, largest, too_large, message):
    assert plan(largest).kernel is not None
    with pytest.raises(treadle.InvalidValueError, match=message):
        plan(too_large)


def test_windows_and_blocks_have_no_limit():
    plan = attention(
        window=(2**63 - 1, 2**63 - 1), block_mask=np.ones((1, 1), bool), block_size=(2**63 - 1,) * 2
    )
    assert plan.kernel is not None
