"""The head sizes and layouts for which only the sm80 kernels use tensor cores."""

import pytest

import treadle
from attention_harness import check, inputs
from attention_options import blocks
from harness import misaligned, on_gpu


def chosen(device, *arrays, **options):
    return treadle.explain("attention", *device.put(*arrays), **options).kernel


@on_gpu
@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [(59, 59), (111, 111), (72, 3), (2, 72), (160, 160), (255, 129), (257, 257), (16, 511)],
)
def test_head_sizes_between_the_kernels(device, head_dim, value_dim):
    arrays = inputs(150, 210, head_dim, value_dim=value_dim, heads=2, kv_heads=1)
    check(device, *arrays)
    check(device, *arrays, causal=True, window=(70, None))


@on_gpu
def test_odd_calls_stay_on_tensor_cores(device):
    q, k, v = inputs(100, 100)
    assert chosen(device, *inputs(100, 100, 59)) == "sm80_d64_general"
    assert chosen(device, *inputs(100, 100, 111)) == "sm80_d128_general"
    assert chosen(device, q, misaligned(k), v) == "sm80_d64_general"
    assert chosen(device, q, k, v, scale=-0.1).endswith("_d64_general")


@on_gpu
@pytest.mark.parametrize("share", [0.01, 0.5])
def test_a_block_mask_over_more_tiles_than_a_warp_has_lanes(device, share):
    check(device, *inputs(130, 7000, heads=1), **blocks((130, 7000), (64, 96), share))
