"""What the tests of the row-wise backward passes share."""

from hypothesis import HealthCheck, settings

import treadle
from harness import assert_accurate, assert_equal, assert_untouched

few_examples = settings(max_examples=30, suppress_health_check=list(HealthCheck))


def takes_any_call(kernel):
    return kernel not in ("cuda_resident", "cuda_dense", "cuda_interleaved")


def flattened(results):
    if isinstance(results, tuple | list):
        return [leaf for result in results for leaf in flattened(result)]
    return [results]


def check_gradients(name, arguments, outputs, kernel, **options):
    """Holds a backward pass to its reference. False if the kernel declines, writing nothing.

    `outputs` is what it takes as `into`, or if that is no tuple as `out`.
    """
    inputs = [x for x in flattened([arguments, *options.values()]) if hasattr(x, "dtype")]
    before = [treadle.reference.float64(x) + 0 for x in inputs]
    expected = getattr(treadle.reference, name)(*arguments, **options)
    written = {"into" if isinstance(outputs, tuple) else "out": outputs}
    try:
        getattr(treadle, name)(*arguments, kernel=kernel, **written, **options)
    except treadle.UnsupportedError:
        for output in flattened(outputs):
            assert_untouched(output)
        return False
    for at, pair in enumerate(zip(flattened(outputs), flattened(expected), strict=True)):
        assert_accurate(*pair, f"result {at} of shape {tuple(pair[0].shape)}:")
    for after, values in zip(inputs, before, strict=True):
        assert_equal(after, values)
    return True
