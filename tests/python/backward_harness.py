"""Runs attention's backward pass on every kernel that serves it, against one float64 reference."""

import numpy as np

import treadle
from attention_harness import all_accurate, described, output_layouts, put_call
from attention_options import hide_with_nan
from harness import assert_accurate, sample
from treadle import reference


def hide_rows(by_query, by_key, options):
    """Fills with NaN the rows of no sequence, in arrays that have q's rows or k's."""
    for arrays, name in ((by_query, "cu_seqlens_q"), (by_key, "cu_seqlens_k")):
        for x in arrays if name in options else ():
            x[: options[name][0]] = x[options[name][-1] :] = np.nan
    for x in by_query:
        hide_with_nan(x, *by_key, **options)


def saved(q, k, v, *, with_d_lse=False, **options):
    """NumPy [d_out, q, k, v, out, lse] and the options, with NaN in all rows of no sequence.

    The forward pass runs on the CPU, which spares each case a wait for the GPU.
    """
    shared = {name: x for name, x in options.items() if not name.startswith("return_")}
    out, lse = output_layouts(q, v, options.get("out_dtype"))
    treadle.attention(q, k, v, return_lse=True, out=(out, lse), **shared)
    d_out = sample(out.shape, out.dtype, seed=7)
    by_row = [lse]
    if with_d_lse:
        options["d_lse"] = np.where(lse == -np.inf, np.nan, sample(lse.shape, seed=8))
        by_row.append(options["d_lse"])
    hide_rows([d_out, q, out, *(x.swapaxes(-1, -2) for x in by_row)], [k, v], options)
    return [d_out, q, k, v, out, lse], options


def gradient_layouts(arrays, options):
    """Dense NumPy arrays with the shapes and dtypes of the gradients, by name."""
    names = "dq", "dk", "dv"
    layouts = {n: np.empty(x.shape, x.dtype) for n, x in zip(names, arrays[1:4], strict=True)}
    for name in ("bias", "sinks"):
        if options.get(f"return_d_{name}"):
            layouts[f"d_{name}"] = np.empty(options[name].shape, np.float32)
    return layouts


def serving_kernels(*arrays, **options):
    """The kernels that accept a call on a device's arrays. There is always one."""
    refusals = treadle.explain("attention_backward", *arrays, **options).refusals
    names = [name for name, refusal in refusals.items() if refusal is None]
    assert names, refusals
    return names


def run_each_kernel(device, arrays, options, layouts):
    """(kernel, gradients) of each kernel, for a device's arrays.

    Gradients start as NaN, between guards, and a workspace is likely to be cut from NaN too.
    """
    kernels = serving_kernels(*arrays, **options)
    outputs = zip(*(device.outputs_like(x, len(kernels)) for x in layouts.values()), strict=True)
    runs = []
    for kernel, into in zip(kernels, outputs, strict=True):
        # A layout of the gradients may be more than a kernel takes.
        plan = treadle.explain("attention_backward", *arrays, into=into, kernel=kernel, **options)
        if plan.kernel is None:
            continue
        if plan.workspace_bytes:
            size = plan.workspace_bytes + 255
            device.torch.full((size,), 0xFF, dtype=device.torch.uint8, device=device.name)
        treadle.attention_backward(*arrays, into=into, kernel=kernel, **options)
        runs.append((kernel, dict(zip(layouts, into, strict=True))))
    assert runs
    device.check_guards()
    return runs


def gradients_of_each_kernel(device, arrays, options):
    """(kernel, float64 NumPy gradients) of each kernel, for NumPy arrays."""
    layouts = gradient_layouts(arrays, options)
    return [
        (kernel, {name: device.get(x).astype(np.float64) for name, x in gradients.items()})
        for kernel, gradients in run_each_kernel(
            device, *put_call(device, arrays, options), layouts
        )
    ]


def check_saved(device, arrays, options, layouts=None):
    """Holds the gradients of what `saved` gave to the accuracy rule."""
    __tracebackhide__ = True
    call = f"q, k, v {[x.shape for x in arrays[1:4]]}, {arrays[1].dtype}, {described(options)}"
    layouts = layouts or gradient_layouts(arrays, options)
    arrays, options = put_call(device, arrays, options)
    expected = reference.attention_backward(*arrays, **options)
    checks = [
        (gradient, wanted, f"{kernel}: {name}:")
        for kernel, gradients in run_each_kernel(device, arrays, options, layouts)
        for (name, gradient), wanted in zip(gradients.items(), expected, strict=True)
    ]
    if all_accurate(checks):
        return
    failures = []
    for check_of_one in checks:
        try:
            assert_accurate(*check_of_one)
        except AssertionError as failure:
            failures.append(str(failure))
    raise AssertionError("\n".join([call, *failures]))


def check(device, q, k, v, **options):
    __tracebackhide__ = True
    check_saved(device, *saved(q, k, v, **options))
