"""The references against PyTorch's float64, and the accuracy rule against results known bad."""

import numpy as np
import pytest

from harness import each_distribution, each_dtype, sample
from treadle import reference
from treadle.reference.arrays import rounded


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def qkv(dtype, queries, keys, distribution="gaussian"):
    shapes = (2, queries, 4, 32), (2, keys, 2, 32), (2, keys, 2, 32)
    return [sample(shape, dtype, distribution, seed=i) for i, shape in enumerate(shapes)]


def test_rounding_to_bfloat16_needs_no_extra_package():
    x = np.append(sample(9999, distribution="outliers"), [np.nan, np.inf, 3.4e38, 1e-40, 257, 259])
    np.testing.assert_array_equal(rounded(x, "bfloat16"), x.astype("bfloat16").astype(float))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_pytorchs(torch, causal):
    q, k, v = qkv("float32", 5, 9)
    heads_first = (torch.tensor(x).double().transpose(1, 2) for x in (q, k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    wanted = sdpa(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)
    expected = reference.attention(q, k, v, causal=causal, align="top_left")
    np.testing.assert_allclose(expected.exact, wanted, atol=1e-13)


def test_rows_that_see_no_key_are_zero():
    q, k, v = np.zeros((1, 3, 1, 4), "f"), np.ones((1, 1, 1, 4), "f"), np.full((1, 1, 1, 4), 5, "f")
    out, lse = reference.attention_with_lse(q, k, v, causal=True)
    assert out.exact[0, :, 0, 0].tolist() == [0, 0, 5]
    assert lse.exact.ravel().tolist() == [-np.inf, -np.inf, 0]
    assert lse.error(lse.exact) == 0
    assert lse.error(np.zeros((1, 1, 3))) == np.inf


def test_packed_and_sampled_rows_agree_with_dense_ones():
    q, k, v = qkv("float16", 5, 9)
    dense, dense_lse = reference.attention_with_lse(q, k, v, causal=True)
    flat = [x.reshape(-1, *x.shape[2:]) for x in (q, k, v)]
    flat[0] = np.concatenate([flat[0], flat[0][:1]])  # a row past the last offset
    offsets = {"cu_seqlens_q": [0, 5, 5, 10], "cu_seqlens_k": [0, 9, 9, 18]}
    packed, lse = reference.attention_with_lse(*flat, causal=True, rows=[1, 7, 10], **offsets)
    np.testing.assert_allclose(packed.exact[:2], dense.exact[[0, 1], [1, 2]])
    np.testing.assert_allclose(lse.exact[:, 1], dense_lse.exact[1, :, 2])
    assert not packed.exact[2].any()


def test_matmul_repeats_in_runs():
    a, b = sample((2, 3, 4), seed=1), sample((5, 6, 4, 2), seed=2)
    np.testing.assert_allclose(reference.matmul(a, b).exact, a.astype(float).repeat(3, 0) @ b)


def test_hadamard_has_the_sign_of_the_popcount():
    signs = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    assert reference.hadamard(np.eye(16, dtype="f"), scale=4).exact.tolist() == signs


def test_activations_are_pytorchs(torch):
    functional = torch.nn.functional
    x = sample((6, 50), distribution="peaked")
    wide = torch.tensor(x).double()
    for name, wanted in {
        "silu": functional.silu(wide),
        "gelu": functional.gelu(wide),
        "gelu_tanh": functional.gelu(wide, approximate="tanh"),
        "relu": functional.relu(wide),
    }.items():
        expected = reference.gated(x, np.ones_like(x), activation=name)
        np.testing.assert_allclose(expected.exact, wanted, atol=1e-13)
    np.testing.assert_allclose(reference.glu(x, 0).exact, functional.glu(wide, 0))


@each_dtype
def test_tensors_get_the_same_reference_as_arrays(torch, dtype):
    q, k, v = qkv(dtype, 5, 9)
    offsets = np.array([0, 2, 2, 5], np.int32)
    calls = [
        lambda q, k, v: reference.attention(q, k, v, causal=True),
        lambda q, k, v: reference.attention(q, k[:, :0], v[:, :0]),
        lambda q, k, v: reference.attention_with_lse(q[0], k[0], v[0], cu_seqlens_q=offsets)[1],
        lambda q, k, v: reference.matmul(q.swapaxes(1, 2), k.swapaxes(1, 2).swapaxes(2, 3)),
        lambda q, k, v: reference.linear(q[0, 0, 0], k[0, :, 0], v[0, :, 0, 0]),
        lambda q, k, v: reference.hadamard(q, block=8, pre=k[0, 0, 0], post=v[0, 0, 0]),
        *(lambda q, k, v, a=a: reference.gated(k, v, activation=a) for a in reference.ACTIVATIONS),
    ]
    tensors = [torch.tensor(x.astype("f")).to(getattr(torch, dtype)) for x in (q, k, v)]
    for call in calls:
        from_arrays, from_tensors = call(q, k, v), call(*tensors)
        np.testing.assert_allclose(from_tensors.exact, from_arrays.exact, atol=1e-12)
        np.testing.assert_allclose(from_tensors.allowed, from_arrays.allowed, rtol=0.05)
        assert from_tensors.error(from_arrays.exact) < 1e-3


@each_dtype
@each_distribution
def test_the_rule_passes_a_rounded_result_and_fails_one_bad_element(dtype, distribution):
    expected = reference.attention(*qkv(dtype, 40, 70, distribution), causal=True)
    result = expected.exact.astype(dtype)
    assert expected.error(result) < 0.6
    for wrong in (np.abs(expected.exact).max() * 3, np.nan, np.inf):
        result[1, 17, 2, 5] = wrong
        assert np.argwhere(expected.shares(result) > 1).tolist() == [[1, 17, 2]]


def test_overflow_of_the_plain_formula_allows_nothing():
    q = np.full((1, 2, 1, 64), 40, "float16")
    v = np.array([1, 3], "float16").reshape(1, 2, 1, 1)
    expected = reference.attention(q, q, v)
    assert expected.error(np.full(v.shape, 2)) == 0
    assert expected.error(np.full(v.shape, 2.01)) > 1
