"""The command line and the benchmark, on small cases. Nothing here asserts a speed."""

import json
import re
import signal
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import harness
import treadle
from programs import output_of
from treadle import cli, reference
from treadle.bench import (
    command,
    gradients,
    machines,
    products,
    rowwise,
    serving,
    sweep,
    timing,
    variants,
    warming,
    weights,
    worker,
    workloads,
)
from treadle.bench.cases import GROUPS, Case, all_cases
from treadle.bench.results import Results
from treadle.bench.runner import Runner, Setting

SMALL_WORKLOADS = [
    workloads.Attention(2, 70, 4, 64, causal=True, kv_heads=2),
    workloads.Attention(1, 40, 2, 64, heads_first=True),
    workloads.PackedAttention((5, 40, 17), 2, 64, causal=True),
    products.Linear(40, 320, 64),
    products.GroupedScores(2, 3, 320),
    rowwise.Hadamard(40, 256),
    products.Linear(1, 320, 64),
    products.MixedLinear(4, 320, 64),
    products.GatedLinear(5, 80, 64),
    products.GroupedValues(2, 3, 40),
    *(rowwise.Glu(40, 64, activation) for activation in reference.ACTIVATIONS),
    rowwise.RmsNorm(40, 64),
    rowwise.RmsNorm(40, 64, residual=True),
]
SMALL_CASES = [
    Case("gpu-grid", SMALL_WORKLOADS[0]),
    Case("cpu-attention", workloads.Attention(1, 64, 2, 32), "float32", quick=True),
    Case("cpu-hadamard", rowwise.Hadamard(4, 128), "float32"),
    Case("cpu-hadamard", rowwise.Hadamard(8, 128), "float16"),
]


class InProcessWorker:
    """Starts at once, and sees what a test has patched."""

    def __init__(self, setting, timeout):
        self.setting = setting

    def call(self, function, *arguments, grace=0):
        return function(Runner.open(self.setting), *arguments)

    def close(self):
        pass


class Crashing(rowwise.Hadamard):
    def inputs(self, machine, dtype):
        signal.raise_signal(signal.SIGKILL)


class Spoiling(rowwise.Hadamard):
    """Fails as a GPU does: from then on, so does everything else."""

    def inputs(self, machine, dtype):
        machine.check = machine.random = lambda *_: 1 / 0
        return super().inputs(machine, dtype)


@pytest.fixture(autouse=True)
def brief_races(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-5)
    monkeypatch.setattr(machines, "wait_until_idle", lambda: None)
    threads = machines.cpu_threads()
    yield
    machines.Machine().set_threads(threads)


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    if request.param == "numpy":
        return machines.Machine()
    monkeypatch.setattr(machines, "_compile", lambda formula: formula)  # it would take seconds
    kind = machines.TorchGpu if request.param == "cuda" else machines.TorchCpu
    return kind(pytest.importorskip("torch"))


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs `treadle bench` on the small cases, and returns (status, output, errors)."""
    monkeypatch.setattr(command, "all_cases", lambda threads, isa: SMALL_CASES)
    monkeypatch.setattr(sweep, "Worker", InProcessWorker)
    monkeypatch.setattr(machines.Machine, "copy_bytes", 1 << 16)
    monkeypatch.setattr(machines.Machine, "matmul_size", 64)
    return lambda *words: (cli.main(["bench", "--numpy", *map(str, words)]), *capsys.readouterr())


def test_every_group_has_cases_with_distinct_names():
    cases = all_cases(16, "avx512")
    assert list(dict.fromkeys(case.group for case in cases)) == list(GROUPS)
    assert len({(case.group, case.name, case.dtype) for case in cases}) == len(cases)
    assert [case.threads for case in all_cases(6) if case.threads] == [1, 2, 4, 6]


@pytest.mark.parametrize("workload", SMALL_WORKLOADS, ids=lambda workload: workload.label())
def test_peers_do_the_same_work(machine, workload):
    inputs, options = workload.inputs(machine, "float16"), workload.options(machine, "float16")

    def copied():
        return [machine.clone(x) for x in inputs]

    expected = workload.bind(getattr(reference, workload.operation), inputs, **options)()
    exact = reference.to_numpy(expected.exact)
    if isinstance(workload, workloads.Attention):
        exact = exact.swapaxes(1, 2)
    # These peers round their operands, so that a small result's error follows the large ones.
    rounds = isinstance(workload, products.MixedLinear | products.GatedLinear)
    tolerance = 0.001 * abs(exact).max() if rounds else 0.01
    for name, call in workload.peers(machine, copied()).items():
        result = reference.to_numpy(call()).reshape(exact.shape)
        np.testing.assert_allclose(result, exact, rtol=0.01, atol=tolerance, err_msg=name)

    result = workload.bind(getattr(treadle, workload.operation), copied(), **options)()
    assert workload.error(inputs, options, result) <= 1
    result[(-1,) * result.ndim] += 100
    assert workload.error(inputs, options, result) > 1


@pytest.mark.parametrize(
    ("workload", "traffic"),
    [
        (products.MixedLinear(4, 32, 64), 4 * 64 * 4 + 32 * 64 * 2 + 4 * 32 * 4),
        (products.GatedLinear(4, 32, 64), (4 * 64 + 32 * 64 + 4 * 16) * 2),
        (rowwise.Hadamard(3, 96, 96), 2 * 3 * 96 * 2),
        (rowwise.Hadamard(3, 344, 344, base=172), 2 * 3 * 344 * 2),
        (rowwise.QuantizedHadamard(3, 256), 3 * 256 * 3 + 3 * 2 * 4),
        (rowwise.QuantizedHadamard(3, 256, 256, "float8_e4m3fn"), 3 * 256 * 3 + 3 * 4),
        (rowwise.RmsNorm(3, 64, residual=True), (4 * 3 + 1) * 64 * 2),
    ],
    ids=lambda value: value.label() if isinstance(value, workloads.Workload) else "",
)
def test_every_kernel_of_a_case_is_checked_counted_and_raced(machine, workload, traffic):
    case = Case(f"{'gpu' if machine.device == 'cuda' else 'cpu'}-gates", workload, "float16")
    rows = Runner(machine, Setting(machines.cpu_threads(), kernel_patterns=("*",))).run(case)
    assert sum(row.is_default for row in rows) == 1
    for row in rows:
        assert (row.failure, row.peer_failures, row.bytes) == (None, {}, traffic)
        assert row.is_sound


@pytest.mark.parametrize("codes", ["int8", "float8_e4m3fn"])
def test_a_wrong_code_or_scale_is_noticed(machine, codes):
    workload = rowwise.QuantizedHadamard(3, 256, codes=codes)
    inputs, options = workload.inputs(machine, "float16"), workload.options(machine, "float16")
    values, scales = treadle.hadamard_quantize(*inputs, **options)
    assert workload.error(inputs, options, (values, scales * 1.2)) > 1
    values[-1] = values[0]
    assert workload.error(inputs, options, (values, scales)) > 1


def test_a_copy_and_a_read_move_as_many_bytes_as_the_case():
    machine = machines.TorchCpu(pytest.importorskip("torch"))
    gate, linear = rowwise.Glu(40, 64), products.Linear(1, 8, 64)
    copy = gate.bounds(machine, gate.inputs(machine, "bfloat16"), 40 * 96 * 2)["copy"]
    assert 2 * workloads.nbytes(copy()) == 40 * 96 * 2
    inputs = linear.inputs(machine, "float32")
    assert linear.bounds(machine, inputs, 0)["read"]() == inputs[1].sum()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "workload",
    [
        variants.BlockSparse(1, 512, 1, 16),
        variants.Windowed(1, 256, 1, 16, window=40),
        variants.Softcapped(1, 256, 1, 16, softcap=2),
        variants.Biased(2, 40, 2, 16),
    ],
    ids=lambda workload: workload.label(),
)
def test_a_variant_and_its_peer_count_and_do_the_same_work(monkeypatch, workload):
    machine = machines.TorchCpu(pytest.importorskip("torch"))
    monkeypatch.setattr(variants, "_compiled_flex", lambda: variants._flex_module().flex_attention)
    inputs, options = workload.inputs(machine, "float32"), workload.options(machine, "float32")
    (peer,) = workload.peers(machine, inputs).values()
    assert reference.attention(*inputs, **options).error(peer().swapaxes(1, 2)) <= 1
    visible = treadle.attention_probs(*inputs[:2], **options).count_nonzero().item()
    assert workload.flops() == pytest.approx(4 * workload.head_dim * visible, rel=0.01)


@pytest.mark.parametrize(
    "workload",
    [
        serving.Decoding((40, 40)),
        serving.Ragged((1, 70, 9), page_size=16),
        serving.Speculative((40, 40), queries=4),
        serving.Paged((32, 32), queries=32, page_size=16),
        serving.Invariant((40, 3), page_size=1),
        serving.Mixed((20, 33, 33), page_size=16),
        serving.Quantized((40, 40), page_size=16, format="int4"),
        serving.Append(32, page_size=16, format="fp8"),
    ],
    ids=lambda workload: workload.label(),
)
def test_serving_cases_are_checked_and_raced(machine, workload):
    case = Case(f"{'gpu' if machine.device == 'cuda' else 'cpu'}-decode", workload)
    (row,) = Runner(machine, Setting(machines.cpu_threads())).run(case)
    assert (row.failure, row.peer_failures) == (None, {})
    assert row.is_sound

    inputs, options = workload.inputs(machine, "float16"), workload.options(machine, "float16")
    result = getattr(treadle, workload.operation)(*inputs, **options)
    inputs[0][(-1,) * inputs[0].ndim] += 100
    if type(workload) is serving.Paged:
        assert workload.error(inputs, options, workload.peers(machine, inputs)["dense"]()) <= 1
    assert workload.error(inputs, options, result) > 1


@pytest.mark.parametrize(
    "workload",
    [*map(gradients.Backward, SMALL_WORKLOADS[:3]), gradients.Deterministic(SMALL_WORKLOADS[0])],
    ids=lambda workload: workload.label(),
)
def test_backward_cases_are_checked_and_their_peers_give_the_same_gradients(machine, workload):
    case = Case(f"{'gpu' if machine.device == 'cuda' else 'cpu'}-backward", workload, "float16")
    (row,) = Runner(machine, Setting(machines.cpu_threads())).run(case)
    assert (row.failure, row.peer_failures) == (None, {})
    assert row.is_sound

    inputs, options = workload.inputs(machine, "float16"), workload.options(machine, "float16")
    result = treadle.attention_backward(*inputs, **options)
    for name, call in workload.peers(machine, inputs).items():
        for pair in zip(call(), result, strict=True):
            np.testing.assert_allclose(*map(reference.to_numpy, pair), 0.01, 0.01, err_msg=name)
    for spoiled in range(3):
        wrong = [machine.clone(x) for x in result]
        wrong[spoiled][(-1,) * inputs[0].ndim] += 100
        assert workload.error(inputs, options, wrong) > 1


@pytest.mark.parametrize(
    ("workload", "weight_bytes"),
    [
        (weights.QuantizedLinear(1, 384, 256, weights.Gguf("Q4_0")), 384 * 8 * 18),
        (weights.QuantizedLinear(40, 384, 512, weights.Gguf("Q6_K")), 384 * 2 * 210),
        (weights.QuantizedLinear(1, 384, 256, weights.Exl3(3, "mul1")), 384 * 96 + 2 * 640),
        (weights.QuantizedGatedLinear(2, 512, 256, weights.Gguf("Q4_K")), 512 * 144),
        (weights.QuantizedGatedLinear(2, 512, 256, weights.Exl3(4)), 512 * 128 + 4 * 512),
    ],
    ids=lambda value: value.label() if isinstance(value, workloads.Workload) else "",
)
def test_quantized_weights_are_checked_counted_and_raced(machine, workload, weight_bytes):
    case = Case(f"{'gpu' if machine.device == 'cuda' else 'cpu'}-weights", workload)
    (row,) = Runner(machine, Setting(machines.cpu_threads())).run(case)
    assert (row.failure, row.peer_failures) == (None, {})
    assert row.is_sound

    inputs = workload.inputs(machine, "bfloat16")
    result = getattr(treadle, workload.operation)(*inputs)
    assert row.bytes == workloads.nbytes(inputs[0], result) + weight_bytes
    (peer,) = workload.peers(machine, inputs).values()
    ours, theirs = (reference.to_numpy(y).astype("float32") for y in (result, peer()))
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)
    result[-1, -1] += float(abs(ours).max())
    assert workload.error(inputs, {}, result) > 1


def test_decoding_counts_only_the_keys_that_it_reads():
    workload = serving.Quantized((1, 70), page_size=16, format="int4")
    inputs = workload.inputs(machines.Machine(), "float16")
    assert workload.traffic(inputs, inputs[0]) == 2 * inputs[0].nbytes + 2 * 71 * 8 * (64 + 8)


def test_a_case_may_name_its_kernels_and_its_peer():
    runner = Runner(machines.Machine(), Setting(machines.cpu_threads()))
    case = Case("cpu-attention", variants.Dropped(1, 40, 2, 16), "float32", kernels="*_baseline")
    (row,) = runner.run(case)
    assert row.is_sound
    assert row.kernel.endswith("_baseline")
    (row,) = runner.run(replace(case, kernels="none_*"))
    assert row.failure == "no kernel none_* serves it"
    (row,) = runner.run(Case("cpu-linear", SMALL_WORKLOADS[4], "float32", peer="folded"))
    assert list(row.peers) == ["folded"]


@pytest.mark.parametrize("group", ["hadamard", "call"])
def test_a_case_is_timed_by_graph_or_clock_beside_its_peer(machine, group):
    case = Case(f"{'gpu' if machine.device == 'cuda' else 'cpu'}-{group}", SMALL_WORKLOADS[5])
    (row,) = Runner(machine, Setting(machines.cpu_threads())).run(case)
    assert (row.failure, row.peer_failures) == (None, {})
    assert row.kernel in treadle.kernels("hadamard", machine.device)
    assert row.is_sound
    assert row.bytes == 2 * 40 * 256 * 2
    assert row.speedup("matmul") > 0


def test_warming_calls_each_compiled_peer_and_names_those_that_fail(bench, monkeypatch):
    called = []

    def formula(functional, x, activation):
        called.append(activation)
        if activation == "relu":
            raise worker.WorkerLostError("no compiler")

    machine = machines.TorchCpu(pytest.importorskip("torch"))
    cases = [Case("gpu-gates", rowwise.Glu(2, 8, name)) for name in ("relu", "gelu", "silu")]
    monkeypatch.setattr(command, "all_cases", lambda *_: [*cases, *SMALL_CASES])
    monkeypatch.setattr(warming, "Worker", InProcessWorker)
    monkeypatch.setattr(Runner, "open", lambda setting: Runner(machine, setting))
    monkeypatch.setattr(rowwise, "torch_glu", formula)
    status, output, _ = bench("--warm", "--threads", 2)
    assert (status, output) == (1, "a peer failed on gpu-gates relu 2x8: no compiler\n")
    assert sorted(called) == ["gelu", "relu", "silu"]


def test_a_saved_run_gives_the_same_tables_and_chart(bench, tmp_path):
    saved, first, second = (tmp_path / name for name in ("run.json", "first.svg", "second.svg"))
    status, live, errors = bench("cpu", "--json", saved, "--chart", first)
    assert status == 0
    assert re.search(r"\] 1/3 .* cpu-hadamard\n", errors)
    assert "vs NumPy" in live
    status, loaded, _ = bench("--load", saved, "--chart", second)
    assert status == 0
    assert loaded.endswith(live)
    assert first.read_text() == second.read_text()
    assert "cpu-attention" not in bench("--load", saved, "hadamard")[1]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["--quick"], ["d32 full s64 b1 h2"]),
        (["hadamard", "--dtype", "float16"], ["8x128 block 128"]),
        (["--device", "cpu", "--name", "4x*", "--name", "d64"], ["4x128 block 128"]),
    ],
)
def test_filters(bench, words, names):
    status, output, _ = bench(*words, "--threads", 1, "--json")
    assert status == 0
    assert [(row["name"], row["threads"]) for row in json.loads(output)["rows"]] == [(*names, 1)]
    assert [line[28:] for line in bench(*words, "--list")[1].splitlines()] == names


def test_a_pattern_races_every_kernel_that_matches(bench):
    rows = json.loads(bench("--name", "4x128", "--kernel", "*", "--json")[1])["rows"]
    refusals = treadle.explain("hadamard", harness.sample((4, 128))).refusals
    assert [row["kernel"] for row in rows] == [name for name, why in refusals.items() if not why]


@pytest.mark.parametrize(
    ("broken", "words"),
    [(lambda x, **_: x * np.nan, "WRONG"), (lambda x, **_: x.nonesuch, "no attribute 'nonesuch'")],
)
def test_a_bad_case_fails_the_run_but_does_not_stop_it(bench, monkeypatch, tmp_path, broken, words):
    monkeypatch.setattr(treadle, "attention", lambda q, k, v, **options: broken(q))
    status, output, _ = bench("cpu", "--json", tmp_path / "run.json")
    assert status == 1
    assert words in output
    rows = Results.from_json((tmp_path / "run.json").read_text()).rows
    assert [row.is_sound for row in rows] == [False, True, True]


def test_a_crash_or_a_spoiled_device_costs_only_its_own_case(bench, monkeypatch):
    good = rowwise.Hadamard(4, 128)
    cases = [Case("cpu-gates", kind, "float32") for kind in (Crashing(1, 128), good)]
    cases += [Case("cpu-gates", kind, "float32") for kind in (Spoiling(2, 128), good)]
    monkeypatch.setattr(command, "all_cases", lambda *_: [*cases, SMALL_CASES[2]])
    monkeypatch.setattr(sweep, "Worker", worker.Worker)
    status, output, _ = bench("--json")
    assert status == 1
    assert [row["failure"] for row in json.loads(output)["rows"]] == [
        f"its process ended ({signal.strsignal(signal.SIGKILL)})",
        None,
        "division by zero",
        "not tried, after the faults before",
        None,
    ]


def hang(runner):
    time.sleep(600)


def test_a_hung_worker_is_given_up():
    hung = worker.Worker(Setting(threads=1, use_torch=False), timeout=0.1)
    with closing(hung), pytest.raises(worker.WorkerLostError, match=r"did not finish in 0\.1 s"):
        hung.call(hang)


def test_a_gpu_without_pytorch_is_explained(bench, monkeypatch):
    monkeypatch.setattr(command._native, "gpu_count", lambda: 1)
    status, output, _ = bench()
    assert status == 0
    assert "The GPU cases need PyTorch with CUDA" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["convolution"], "no group matches 'convolution'; the groups are gpu-grid"),
        (["--name", "nonesuch"], "no case matches"),
        (["--kernel", "nonesuch"], "no kernel matches 'nonesuch'"),
        (["--device", "cuda"], "need"),
        (["--warm"], "none of these cases has a compiled peer"),
        (["--json", "missing/run.json"], "cannot write missing/run.json"),
        (["--load", "missing.json"], "No such file"),
        (["--load", __file__], "is not the JSON that treadle bench writes"),
        (["hadamard", "--chart", "chart.svg"], "a chart needs results from gpu-grid"),
    ],
)
def test_bad_options_are_named(bench, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, errors = bench(*words)
    assert status == 2
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_info_names_every_device_and_kernel():
    output = output_of("-m", "treadle", "info")
    assert all(device.name in output for device in treadle.devices())
    assert {"attention_probs", *treadle.kernels("attention")} <= set(output.split())


def test_numpy_alone_is_enough(monkeypatch, tmp_path):
    for package in ("torch", "ml_dtypes"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.syspath_prepend(tmp_path)
    assert "vs NumPy" in output_of("-m", "treadle", "bench", "cpu-call")


def test_an_instruction_set_holds_for_both_sides():
    pytest.importorskip("torch")
    if "avx2" not in treadle.devices()[0].features:
        pytest.skip("needs AVX2")
    saved = json.loads(output_of("-m", "treadle", "bench", "cpu-call", "--isa", "avx2", "--json"))
    assert saved["rows"][0]["kernel"].endswith("_avx2")
    assert "(AVX2, oneDNN held to AVX2)" in saved["devices"]["cpu (avx2)"]["peers"]
