"""`treadle bench`: chooses cases, runs them or loads a saved run, and presents the results."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import treadle
from treadle import _native
from treadle._inspection import OPERATIONS
from treadle.bench import chart, machines, tables
from treadle.bench.cases import DTYPES, GROUPS, Case, all_cases
from treadle.bench.results import Results, Row
from treadle.bench.runner import Setting
from treadle.bench.sweep import Sweep
from treadle.bench.warming import warm

_STANDARD_OUTPUT = Path("-")


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 4096")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cases").add_argument
    add("groups", nargs="*", metavar="GROUP", help="part of a group's name, or a pattern")
    add("--name", action="append", help="part of a case's name, or a pattern; may be repeated")
    add("--device", choices=("cpu", "cuda"))
    add("--dtype", choices=DTYPES, action="append", help="may be repeated")
    add("--quick", action="store_true", help="a few cases, in seconds")
    add("--list", action="store_true", help="name the cases and stop")
    add("--warm", action="store_true", help="fill PyTorch's compile cache for their peers and stop")

    add = parser.add_argument_group("conditions").add_argument
    add("--kernel", action="append", help="race the kernels of this name or pattern, such as '*'")
    add("--threads", type=_count, help="CPU threads (default: OpenMP's setting)")
    add(
        "--isa",
        choices=(*machines.INSTRUCTION_SETS, "native"),
        help="hold both sides to it, without AMX (default: the widest); native holds neither",
    )
    add("--timeout", type=_count, metavar="SECONDS", help="for a case (default: GPU 30, CPU 300)")
    add("--numpy", action="store_true", help="compare with NumPy even if PyTorch is installed")

    add = parser.add_argument_group("output").add_argument
    add(
        "--json",
        nargs="?",
        const=_STANDARD_OUTPUT,
        type=Path,
        metavar="FILE",
        help="save results as they arrive; with no file, print them in place of the tables",
    )
    add("--markdown", action="store_true", help="print the tables in Markdown")
    add("--chart", type=Path, metavar="FILE.svg", help="draw attention against its peers")
    add("--load", type=Path, metavar="FILE", help="present a saved run, and measure nothing")


def _matches(name: str, patterns: Sequence[str] | None) -> bool:
    return not patterns or any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _is_wanted(item: Case | Row, args: argparse.Namespace) -> bool:
    return (
        _matches(item.group, args.groups)
        and _matches(item.name, args.name)
        and args.device in (None, item.device)
        and item.dtype in (args.dtype or DTYPES)
    )


def _check_arguments(args: argparse.Namespace) -> None:
    for pattern in args.groups:
        if not any(_matches(group, [pattern]) for group in GROUPS):
            raise UsageError(f"no group matches {pattern!r}; the groups are {', '.join(GROUPS)}")
    known = [kernel for name in OPERATIONS for kernel in treadle.kernels(name)]
    for pattern in args.kernel or ():
        if not any(fnmatchcase(kernel, pattern) for kernel in known):
            raise UsageError(f"no kernel matches {pattern!r}; `treadle info` lists them")
    if args.isa not in (None, "native", *machines.instruction_sets()):
        raise UsageError(f"this CPU has no {args.isa}")
    for path in (args.json, args.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"cannot write {path}: it must name a file in a folder that exists")


def _chosen_cases(args: argparse.Namespace, threads: int) -> list[Case]:
    widest = next(reversed(machines.instruction_sets()), None)
    cases = all_cases(threads, None if args.isa == "native" else args.isa or widest)
    cases = [case for case in cases if _is_wanted(case, args) and (case.quick or not args.quick)]
    if not cases:
        raise UsageError("no case matches; --list names them")
    return cases


def _measure(args: argparse.Namespace, command: str, threads: int) -> Results:
    cases = _chosen_cases(args, threads)
    cases = [case for case in cases if case.device == "cpu" or _native.gpu_count()]
    if not cases:
        raise UsageError("these cases need a GPU and a build with CUDA; `treadle info` finds none")

    def show(text: str) -> None:
        if args.json != _STANDARD_OUTPUT:
            print(text, end="\n\n", flush=True)

    results = Results(treadle.__version__, command)
    setting = Setting(threads, use_torch=not args.numpy, kernel_patterns=tuple(args.kernel or ()))
    save = partial(_save, results, args.json)
    Sweep(results, setting, args.timeout, args.markdown, show, save).measure(cases)
    return results


def _warm(args: argparse.Namespace, threads: int) -> int:
    cases = [case for case in _chosen_cases(args, threads) if case.has_compiled_peer]
    if not cases:
        raise UsageError("none of these cases has a compiled peer")
    failures = warm(cases, Setting(threads, use_torch=not args.numpy))
    print("\n".join(failures) or f"Compiled the peers of {len(cases)} cases.")
    return int(bool(failures))


def _save(results: Results, path: Path | None) -> None:
    if path not in (None, _STANDARD_OUTPUT):
        path.write_text(results.to_json())


def _load(args: argparse.Namespace) -> Results:
    try:
        results = Results.from_json(args.load.read_text())
    except ValueError as error:
        raise UsageError(f"{args.load} is {error}") from error
    results.rows = [row for row in results.rows if _is_wanted(row, args)]
    return results


def run(args: argparse.Namespace, command: str) -> int:
    """Returns 1 if a call of Treadle failed or was inaccurate. A peer's failure is only shown."""
    _check_arguments(args)
    threads = args.threads or machines.cpu_threads()
    if args.list:
        cases = _chosen_cases(args, threads)
        print("\n".join(f"{case.group:18}{case.dtype:10}{case.name}" for case in cases))
        return 0
    if args.warm:
        return _warm(args, threads)

    if args.load:
        results = _load(args)
        text = tables.report(results, markdown=args.markdown)
    else:
        results = _measure(args, command, threads)
        text = tables.footer(results)
    if not results.rows and not results.failures:
        raise UsageError(" ".join(["no case is left to show.", *results.notes]))
    _save(results, args.json)
    sys.stdout.write(results.to_json() if args.json == _STANDARD_OUTPUT else f"{text}\n")

    if args.chart:
        try:
            args.chart.write_text(chart.draw(results), encoding="utf-8")
        except ValueError as error:
            raise UsageError(str(error)) from error
    return int(bool(results.failures) or not all(row.is_sound for row in results.rows))
