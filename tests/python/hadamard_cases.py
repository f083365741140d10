"""What the tests of the Hadamard transform and of its quantized form share."""

import numpy as np
import pytest

import treadle
from harness import ones

POWERS = [2**power for power in range(16)]
FAMILIES = [order * power for order in (12, 20, 28) for power in POWERS if order * power <= 32768]
BLOCKS = POWERS + FAMILIES

# One for each way in which some kernel divides its work.
TYPICAL_BLOCKS = [32, 1024, 96, 20 * 128, 4096, 28 * 512, 32768]

_IN_REGISTERS = ("sm90_mma", "cuda_dense")


def takes_any_layout(kernel):
    return kernel not in (*_IN_REGISTERS, "sm80_panels")


def takes_dense(kernel, dtype, block=128, *, order=None, pre=False, post=False):
    """Whether a kernel must serve a call whose rows are dense and aligned, given shared memory.

    `order` is that of a caller's base.
    """
    if kernel in _IN_REGISTERS and (order or block not in POWERS[:11]):
        return False
    if kernel == "sm90_mma":
        return dtype != "float32" and block >= 32 and not pre and not post
    if kernel == "sm80_panels":
        order = order or next(m for m in (1, 12, 20, 28) if block / m in POWERS)
        return dtype != "float32" and block >= 8 * order and not pre
    return True


def kernels_with_code(device):
    """A device's kernels, less `sm80_panels` if it runs Turing's code."""
    refusals = treadle.explain("hadamard", device.put(ones(64, dtype="float16"))).refusals
    names = treadle.kernels("hadamard", device.name)
    return [name for name in names if refusals[name] != "needs code for sm_80 or later"]


@pytest.fixture
def kernel_has_code(request):
    """Skips a test whose `kernel` is not among those."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if parameters.get("kernel") == "sm80_panels" and "sm80_panels" not in kernels_with_code(
        parameters["device"]
    ):
        pytest.skip("needs code for sm_80 or later")


def skip_without_room(device, kernel):
    """For a test whose blocks need all of Hopper's shared memory in the kernels that use it."""
    if (
        kernel in ("sm80_panels", "cuda_shared")
        and device.torch.cuda.get_device_capability()[0] != 9
    ):
        pytest.skip("needs 227 KB of shared memory")


def then_zeros(first, length):
    return np.r_[first, np.zeros(length - 1)]
