"""The `treadle` command."""

import argparse
import shlex
import sys
from collections.abc import Sequence

import treadle
from treadle._inspection import OPERATIONS
from treadle.bench import command as bench

_INTERRUPTED = 130  # the shell's status for Ctrl-C


def _info() -> str:
    lines = [f"Treadle {treadle.__version__}"]
    usable = set()
    width = max(map(len, OPERATIONS))
    for device in treadle.devices():
        unit = "thread" if device.type == "cpu" else "multiprocessor"
        processors = f"{device.processor_count} {unit}{'s' * (device.processor_count != 1)}"
        lines += ["", f"{device}: {device.name}, {processors} ({' '.join(device.features)})"]
        for operation in OPERATIONS:
            kernels = treadle.kernels(operation, device)
            usable.update(kernels)
            lines.append(f"  {operation:{width}}  {' '.join(kernels) or 'none'}")

    built = dict.fromkeys(name for operation in OPERATIONS for name in treadle.kernels(operation))
    if others := [name for name in built if name not in usable]:
        lines += ["", f"Built for devices that are not here: {' '.join(others)}"]
    if not any(name.startswith("cuda_") for name in built):
        lines += ["", "This build has no GPU kernels. They are built wherever nvcc is found."]
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="treadle", description=treadle.__doc__)
    parser.add_argument("--version", action="version", version=treadle.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="name the devices found and their kernels, best first")
    summary = "measure the kernels' error and speed against their peers"
    bench.add_arguments(commands.add_parser("bench", help=summary, description=summary))
    args = parser.parse_args(arguments)

    try:
        if args.command == "bench":
            return bench.run(args, shlex.join(["treadle", *arguments]))
        print(_info())
        return 0
    except (bench.UsageError, treadle.Error, OSError) as error:
        print(f"treadle {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
