"""The benchmark's tables and chart, from made-up results."""

import re
from dataclasses import asdict, replace
from xml.etree import ElementTree

from treadle.bench import (
    chart,
    tables,
)
from treadle.bench.cases import all_cases
from treadle.bench.results import Device, Limits, Results, Row


def made_up_grid():
    """Treadle at 500 TFLOP/s, with cuDNN alternately twice and eight times as slow."""
    device = Device("cuda", "A & B", "", Limits(4e12, 8e14))
    results = Results("0", "treadle bench", {"cuda": device})
    for index, case in enumerate(c for c in all_cases(1) if c.group == "gpu-grid"):
        flops = case.workload.flops()
        row = Row(case.group, case.name, "cuda", case.dtype, asdict(case.workload), kernel="k")
        peers = {"cuDNN": flops / 5e14 * (8 if index % 2 else 2)}
        results.rows.append(replace(row, error=0.5, seconds=flops / 5e14, flops=flops, peers=peers))
    return results


def test_the_summary_has_the_mean_and_the_worst_case_of_right_answers():
    results = made_up_grid()
    text = tables.report(results)
    assert "geometric mean 4.00x over 18, worst 2.00x" in text
    assert "500 TFLOP/s" in text
    assert "62%" in text
    for row in results.rows[::2]:
        row.error = 3
    text = tables.report(results, markdown=True)
    assert "- vs cuDNN: geometric mean 8.00x over 9" in text
    assert text.count("| WRONG 3 |") == 9


def test_scaling_is_given_for_treadle_and_its_peer():
    one = Row("cpu-scaling", "t1", "cpu", "float32", {}, 1, "k", error=0, seconds=12, bytes=1)
    rows = [replace(one, peers={"P": 20}), replace(one, threads=16, seconds=1, peers={"P": 2})]
    assert "from 1 to 16 threads: Treadle 12.0x, P 10.0x" in tables.group_table(rows, Limits(1, 1))


def test_cpu_means_keep_the_dtypes_apart():
    row = Row("cpu-attention", "a", "cpu", "float32", {}, 1, "k", error=0, seconds=1, bytes=1)
    rows = [replace(row, peers={"P": 2}), replace(row, dtype="float16", peers={"P": 8})] * 2
    text = tables.group_table(rows, Limits(1, 1))
    assert "float32 vs P: geometric mean 2.00x over 2" in text
    assert "float16 vs P: geometric mean 8.00x over 2" in text


def test_each_named_series_has_a_summary_that_pools_its_dtypes():
    row = Row("cpu-gates", "a", "cpu", "float32", {}, 1, "k", error=0, seconds=1, bytes=1 << 30)
    rows = [
        replace(row, series="small", peers={"copy": 2}),
        replace(row, series="small", peers={"copy": 0.5}, dtype="float16", seconds=4),
        replace(row, series="small", peers={"copy": 9}, error=2),
        replace(row, series="large", peers={"P": 3}),
    ]
    assert tables.group_table(rows, Limits(1 << 30, 1)).split("\n  ")[-3:] == [
        "small: vs copy: geometric mean 0.50x over 2, worst 0.12x (a, float16); 1 failed or wrong",
        "small: of the limit: geometric mean 0.50 over 2, worst 0.25 (a, float16); "
        "1 failed or wrong",
        "large: vs P: 3.00x (a)",
    ]


def test_raced_kernels_are_summarised_after_the_defaults():
    row = Row("gpu-linear", "a", "cuda", "float16", {}, forced=True, error=0, peers={"P": 4})
    rows = [
        replace(row, kernel=kernel, seconds=seconds, is_default=seconds == 1)
        for kernel, seconds in (("j", 1), ("k", 4), ("j", 4), ("k", 1))
    ]
    text = tables.group_table(rows, Limits(1, 1))
    assert re.findall(r"(\w+) vs P: geometric mean (\S+)", text) == [
        ("default", "4.00x"),
        ("j", "2.00x"),
        ("k", "2.00x"),
    ]
    assert re.findall(r"(\w) \* ", text) == ["j", "k"]


def test_a_case_bound_by_decoding_is_given_in_weights_a_second():
    row = Row("gpu-exl3", "a", "cuda", "bfloat16", {}, series="one row", error=0, seconds=1e-6)
    text = tables.group_table([replace(row, weights=2_500_000)], Limits(1, 1))
    assert " 2.50e12 weights/s " in text
    assert text.endswith("one row: weights a second: 2.50e12 (a)")


def test_the_charts_bars_are_to_scale():
    svg = ElementTree.fromstring(chart.draw(made_up_grid()))
    assert "A & B. Geometric mean: 4.00" in "".join(svg.itertext())
    heights = [float(box.get("height")) for box in svg.findall("{*}rect")]
    assert [heights.count(max(heights) / factor) for factor in (1, 2, 8)] == [18, 9, 9]
