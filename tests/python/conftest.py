"""Markers, skips and guard checks for the whole suite. harness.py says how to write a test."""

import gc
import os

# Workers that each start a thread for every core spend their time waiting for one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# JAX would take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import pytest

import harness
import treadle

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "huge: takes gigabytes of memory")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' imports make a million lasting objects, which the collector need not scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := harness.why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def guards_are_intact():
    yield
    for device in harness.DEVICES:
        device.check_guards()


@pytest.fixture(autouse=True)
def huge_memory_is_returned(request):
    """PyTorch would keep it from the other workers."""
    yield
    if request.node.get_closest_marker("huge") and request.node.get_closest_marker("gpu"):
        harness.CUDA.torch.cuda.empty_cache()


@pytest.fixture
def no_gradients():
    with pytest.importorskip("torch").no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Every call that reaches Treadle, as (operation, arguments, options, result)."""
    recorded = []

    def record(name):
        operation = getattr(treadle, name)

        def recording(*arguments, **options):
            recorded.append((name, arguments, options, operation(*arguments, **options)))
            return recorded[-1][-1]

        monkeypatch.setattr(treadle, name, recording)

    for name in ("attention", "linear", "gated_linear", "gated", "glu", "rms_norm"):
        record(name)
    return recorded
