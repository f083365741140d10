"""treadle.distributed. Functions named `on_ranks_*` run on every rank of a world."""

import ctypes
import os
import platform
import re
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import pytest

import treadle
from harness import assert_accurate, sample
from programs import output_of
from treadle import reference
from worlds import LOOPBACK, World

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.utils.checkpoint import CheckpointFunction  # noqa: E402

from treadle.distributed import _call, _layouts, _ranks, _ring, attention, gather, shard  # noqa: E402

METHODS, LAYOUTS = ("ring", "heads"), ("contiguous", "zigzag")

# `shape` is (batch, queries, keys, heads, KV heads, head size, value size), and `alibi_slopes` and
# `sinks` are shapes.
CASES = {
    "full": {},
    "causal": {"causal": True},
    "causal bfloat16": {"causal": True, "dtype": "bfloat16"},
    "full float16": {"dtype": "float16", "scale": 0.3},
    "peaked": {"causal": True, "distribution": "peaked"},
    "window": {"causal": True, "window": (17, None)},
    "window on both sides": {"window": (1, 13)},
    "softcap": {"causal": True, "softcap": 2.0},
    "alibi": {"alibi_slopes": (2, 8)},
    "sinks": {"causal": True, "sinks": (8,)},
    "lse": {"causal": True, "return_lse": True},
    "everything": {
        "causal": True,
        "window": (50, 0),
        "softcap": 5.0,
        "alibi_slopes": (8,),
        "sinks": (2, 8),
        "return_lse": True,
        "deterministic": True,
        "dtype": "bfloat16",
    },
    "one KV head": {"causal": True, "shape": (1, 48, 48, 8, 1, 16, 16), "dtype": "float16"},
    "three KV heads": {"causal": True, "shape": (1, 48, 48, 12, 3, 16, 16)},
    "more keys, narrow values": {"shape": (2, 8, 72, 4, 4, 24, 8), "sinks": (4,)},
    "a token to a span": {"causal": True, "shape": (1, 8, 8, 4, 2, 8, 8)},
    "unchecked": {"causal": True, "check": False},
}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """The world of a size and a backend, which starts once for all tests."""
    made = []

    @cache
    def world(size, backend="gloo"):
        made.append(World(tmp_path_factory.mktemp("world"), size, backend))
        return made[-1]

    yield world
    for each in made:
        each.close()


@pytest.fixture(params=[2, 4])
def world(request, worlds):
    return worlds(request.param)


def tensor(shape, dtype="float32", distribution="gaussian", *, seed=0, device="cpu"):
    values = torch.from_numpy(sample(shape, "float32", distribution, seed=seed))
    return values.to(device, getattr(torch, dtype))


def on_ranks_compare(
    method,
    layout,
    *,
    shape=(2, 96, 96, 8, 2, 32, 32),
    dtype="float32",
    distribution="gaussian",
    device="cpu",
    group=None,
    return_lse=False,
    check=True,
    **options,
):
    """Holds the gathered results and gradients to the rule that one process's must meet."""
    batch, queries, keys, heads, kv_heads, head_dim, value_dim = shape
    q = tensor((batch, queries, heads, head_dim), dtype, distribution, seed=1, device=device)
    k = tensor((batch, keys, kv_heads, head_dim), dtype, distribution, seed=2, device=device)
    v = tensor((batch, keys, kv_heads, value_dim), dtype, seed=3, device=device)
    d_out = tensor((batch, queries, heads, value_dim), dtype, seed=4, device=device)
    d_lse = tensor((batch, heads, queries), seed=5, device=device) if return_lse else None
    if "alibi_slopes" in options:
        options["alibi_slopes"] = tensor(options["alibi_slopes"], seed=6, device=device).abs() / 8
    if "sinks" in options:
        options["sinks"] = tensor(options["sinks"], seed=7, device=device).requires_grad_()

    where = {"group": group, "layout": layout}
    leaves = [shard(x, **where).requires_grad_() for x in (q, k, v)]
    results = attention(
        *leaves, method=method, return_lse=return_lse, check=check, **where, **options
    )
    if return_lse:
        torch.autograd.backward(results, (shard(d_out, **where), shard(d_lse, dim=2, **where)))
    else:
        results.backward(shard(d_out, **where))

    with torch.no_grad():
        single_out, lse = treadle.attention(q, k, v, return_lse=True, **options)
        out = gather(results[0] if return_lse else results, **where)
        lse = gather(results[1], dim=2, **where) if return_lse else lse
        gradients = [gather(x.grad, **where) for x in leaves]
        if "sinks" in options:
            gradients.append(options["sinks"].grad)
            dist.all_reduce(gradients[-1], group=group)
        if dist.get_rank(group) > 0:
            return

        for result, expected in zip(
            (out, lse), reference.attention_with_lse(q, k, v, **options), strict=True
        ):
            assert_accurate(result, expected)
        saved = d_out, q, k, v, out, lse
        options.update(d_lse=d_lse, return_d_sinks="sinks" in options)
        wanted = reference.attention_backward(*saved, **options)
        for name, result, expected in zip("qkvs", gradients, wanted, strict=False):
            assert_accurate(result, expected, f"d{name}")
        if dtype == "float32":
            singles = single_out, *treadle.attention_backward(*saved, **options)
            for result, single in zip((out, *gradients), singles, strict=True):
                assert (result - single).norm() <= 1e-5 * single.norm()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", METHODS)
def test_results_and_gradients_match_one_process(world, method, layout, case):
    world.run(on_ranks_compare, method, layout, **CASES[case])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_ring_drops_the_weights_that_one_process_does(world, layout, causal):
    world.run(on_ranks_compare, "ring", layout, causal=causal, dropout=0.3, seed=11)


def on_ranks_in_groups():
    odd_ones, others = dist.new_group([1, 2, 3]), dist.new_group([0])
    group, foreign = (others, odd_ones) if dist.get_rank() == 0 else (odd_ones, others)
    for method, layout in product(METHODS, LAYOUTS):
        shape = 1, 36, 36, 6, 2, 16, 16
        on_ranks_compare(method, layout, shape=shape, causal=True, group=group, sinks=(6,))
    with pytest.raises(treadle.InvalidValueError, match=f"rank {dist.get_rank()} is not in group"):
        attention(*[tensor((1, 4, 2, 8))] * 3, foreign)


def test_groups_of_one_and_of_three_ranks(worlds):
    worlds(4).run(on_ranks_in_groups)


def on_ranks_drop(method):
    """With v the identity, out is the weights."""
    torch.manual_seed(dist.get_rank())
    q, v = torch.zeros(1, 32, 4, 8), torch.eye(32)[None, :, None].expand(1, 32, 4, 32)
    q, v = shard(q), shard(v).requires_grad_()
    out = attention(q, q, v, method=method, dropout=0.5)
    out.sum().backward()
    weights = gather(out.detach())[0]
    assert torch.allclose(gather(v.grad)[0, ..., 0], weights.sum(0).T, atol=1e-6)
    assert 0.45 < (weights == 0).float().mean() < 0.55
    assert len((weights == 0).swapaxes(0, 1).unique(dim=0)) == 4
    if method == "ring":
        torch.manual_seed(0)
        single = treadle.attention(gather(q), gather(q), gather(v.detach()), dropout=0.5)
        assert torch.equal(single[0] == 0, weights == 0)


@pytest.mark.parametrize("method", METHODS)
def test_a_drawn_seed_gives_each_head_its_own_mask_in_both_passes(world, method):
    world.run(on_ranks_drop, method)


def on_ranks_train(method):
    def loss(x):
        out, lse = attention(x, x, x, method=method, causal=True, dropout=0.2, return_lse=True)
        return out.sum() + (lse.sum() if dist.get_rank() == 0 else 0)

    x = shard(tensor((1, 16, 4, 8))).requires_grad_()
    torch.manual_seed(0)
    (plain,) = torch.autograd.grad(loss(x), x)
    torch.manual_seed(0)
    CheckpointFunction.apply(loss, True, x).backward()  # `checkpoint` would import the compiler
    assert torch.equal(x.grad, plain)
    with pytest.raises(treadle.UnsupportedError, match="create_graph"):
        torch.autograd.grad(loss(x), x, create_graph=True)

    for name in ("scale", "softcap"):
        with pytest.raises(treadle.UnsupportedError, match=f"{name} requires a gradient"):
            attention(x, x, x, method=method, **{name: torch.ones((), requires_grad=True)})

    # PyTorch's own switch would import the compiler.
    switch = mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True)
    spy = mock.patch.object(treadle, "attention_backward", wraps=treadle.attention_backward)
    with switch, spy as backward:
        loss(x).backward()
    assert {call.kwargs["deterministic"] for call in backward.call_args_list} == {True}

    with torch.autocast("cpu", torch.bfloat16):
        out = attention(x, x, x.bfloat16(), method=method)
    assert torch.equal(out, attention(*[x.bfloat16()] * 3, method=method))

    for shape in ((0, 4, 4, 8), (1, 0, 4, 8)):
        empty = torch.zeros(shape, requires_grad=True)
        attention(empty, empty, empty, method=method, layout="zigzag").sum().backward()
        assert empty.grad.shape == shape


@pytest.mark.parametrize("method", METHODS)
def test_checkpoints_autocast_and_empty_shards(worlds, method):
    worlds(2).run(on_ranks_train, method)


def on_ranks_shard():
    positions = torch.arange(16)
    with pytest.raises(treadle.InvalidValueError, match="x has 12 tokens, but the zigzag layout"):
        shard(positions[:12], layout="zigzag", dim=0)
    with pytest.raises(treadle.AxisError, match="dim is 1, but x has 1 axes"):
        shard(positions)
    with pytest.raises(treadle.UnsupportedError, match="x requires a gradient"):
        gather(torch.ones(1, 2, requires_grad=dist.get_rank() == 2))
    with pytest.raises(treadle.InvalidValueError, match="the ranks disagree on x"):
        gather(torch.ones(1, 1 + dist.get_rank()))
    shards = [shard(positions, layout=layout, dim=-1) for layout in LAYOUTS]
    for layout, own in zip(LAYOUTS, shards, strict=True):
        assert torch.equal(gather(own, layout=layout, dim=0), positions)
    return [own.tolist() for own in shards]


def test_shard_and_gather(worlds):
    assert worlds(4).run(on_ranks_shard)[1] == [[4, 5, 6, 7], [2, 3, 12, 13]]


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}], ids=["fused", "by spans"])
def test_zigzag_gives_every_rank_the_same_work_at_every_step(options):
    size, tokens = 4, 8
    nothing = dict.fromkeys(_call.Call.__annotations__)
    for rank, owner in product(range(size), repeat=2):
        place = {"ranks": _ranks.Ranks(None, rank, size), "layout": _layouts.Layout("zigzag", size)}
        call = _call.Call(**nothing | place | options | {"causal": True})
        blocks = _ring.blocks(call, owner, tokens, tokens)
        scores = sum(torch.ones(tokens, tokens)[b.queries, b.keys].sum() for b in blocks)
        assert owner == rank or scores == tokens**2 / 2


def on_ranks_peak(method):
    """The most bytes that the inputs and both passes add to a rank's resident memory."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def step(batch):
        shape = batch, 64 // dist.get_world_size(), 8, 128
        q, k, v, d_out = (torch.ones(shape, requires_grad=True) for _ in range(4))
        attention(q, k, v, method=method, layout="zigzag", causal=True).backward(d_out)

    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, so that freed tensors are unmapped
    ctypes.CDLL(None).malloc_trim(0)
    step(1)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    step(64)
    return resident("VmHWM") - before


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not os.access("/proc/self/clear_refs", os.W_OK),
    reason="needs glibc, and Linux's peak of resident memory",
)
@pytest.mark.parametrize("method", METHODS)
def test_memory_falls_in_proportion(worlds, method):
    whole_q = 64 * 64 * 8 * 128 * 4
    peaks = {size: max(worlds(size).run(on_ranks_peak, method)) for size in (2, 4)}
    # The inputs, the results and their gradients are 8 tensors as large as a shard of q.
    assert all(8 < peak / (whole_q / size) < 20 for size, peak in peaks.items()), peaks


def good(**changes):
    return {name: torch.ones(1, 4, 4, 8) for name in "qkv"} | changes


def all_of(*shape, **options):
    return {name: torch.ones(shape, **options) for name in "qkv"}


INVALID, DTYPE, UNSUPPORTED = (
    treadle.InvalidValueError,
    treadle.DTypeError,
    treadle.UnsupportedError,
)

# What the last rank alone changes in a good call, and what every rank then raises.
MISTAKES = {
    "tokens": (all_of(1, 6, 4, 8), INVALID, r"on q, .* \[1, 4, 4, 8\] .* 0 and .* \[1, 6, 4, 8\]"),
    "values": ({"v": torch.ones(1, 4, 4, 16)}, INVALID, "disagree on v"),
    "dtype": (all_of(1, 4, 4, 8, dtype=torch.half), INVALID, "float32 .* and float16"),
    "causal": ({"causal": True}, INVALID, "causal, which is False on rank 0 and True on rank"),
    "window": ({"window": [1, None]}, INVALID, r"None on rank 0 and \(1, None\)"),
    "seed": ({"seed": 3}, INVALID, "disagree on seed"),
    "sinks": ({"sinks": torch.ones(4)}, INVALID, "disagree on sinks"),
    "lse": ({"return_lse": True}, INVALID, "disagree on return_lse"),
    "method": ({"method": "heads"}, INVALID, "disagree on method"),
    "layout": ({"layout": "zigzag"}, INVALID, "disagree on layout"),
    "gradient": (all_of(1, 4, 4, 8, requires_grad=True), INVALID, "a gradient is required"),
    "no tensor": ({"k": None}, DTYPE, "k is a NoneType, but must be a torch.Tensor"),
    "float64": (all_of(1, 4, 4, 8, dtype=torch.double), DTYPE, "float64"),
    "KV heads": (all_of(1, 4, 3, 8) | {"q": good()["q"]}, INVALID, "k has 3 heads"),
    "rate": ({"dropout": 1.5}, INVALID, "dropout"),
    "seed's type": ({"seed": torch.tensor([1])}, DTYPE, "must be an int or None"),
    "mask": ({"mask": torch.ones(4, 4) > 0}, UNSUPPORTED, "mask is not supported"),
    "no method": ({"method": "tree"}, INVALID, "method is 'tree', but must be"),
    "no layout": ({"layout": "striped"}, INVALID, "layout is 'striped', but must be"),
    "odd": (all_of(1, 5, 4, 8) | {"layout": "zigzag"}, INVALID, "q has 5 tokens, but the zigzag"),
    "heads": (all_of(1, 4, 3, 8) | {"method": "heads"}, INVALID, "q has 3 heads, but method"),
    "diagonal": ({"q": torch.ones(1, 2, 4, 8), "causal": True}, UNSUPPORTED, "as many of each"),
    "slopes": ({"alibi_slopes": torch.ones(4, requires_grad=True)}, UNSUPPORTED, "a gradient"),
}


def on_ranks_err(mistake):
    changes, kind, message = MISTAKES[mistake]
    with pytest.raises(kind, match=message):
        attention(**good(**changes) if dist.get_rank() == dist.get_world_size() - 1 else good())
    assert torch.allclose(attention(**good()), good()["v"])


@pytest.mark.parametrize("mistake", MISTAKES)
def test_one_ranks_mistake_raises_on_all_and_leaves_them_in_step(world, mistake):
    world.run(on_ranks_err, mistake)


def test_a_call_needs_a_process_group():
    with pytest.raises(INVALID, match="there is no process group: start with torchrun"):
        attention(**good())


def test_the_example_learns_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "long_sequence.py"
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    output = output_of(*torchrun.split(), example, "--tokens", "64", **LOOPBACK)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]


def on_ranks_use_the_gpu(method):
    gpu = {"device": "cuda", "shape": (2, 640, 640, 8, 2, 128, 128), "dtype": "bfloat16"}
    for layout, case in product(LAYOUTS, ("full", "causal", "everything")):
        on_ranks_compare(method, layout, **CASES[case] | gpu)
    on_ranks_compare(method, "zigzag", **CASES["one KV head"], device="cuda")
    if method == "ring":
        on_ranks_compare(method, "zigzag", causal=True, dropout=0.3, seed=11, **gpu)

        # One rank sends nothing in a ring.
        x = torch.full((3, 5), float(dist.get_rank() + 1), device="cuda")
        received = _ranks.Ranks.of("test", None).pass_on(x)()
        assert (received == (dist.get_rank() - 1) % dist.get_world_size() + 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_ranks_on_one_gpu(worlds, size, backend):
    for method in METHODS:
        worlds(size, backend).run(on_ranks_use_the_gpu, method)
