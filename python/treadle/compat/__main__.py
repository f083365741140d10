"""`python -m treadle.compat script.py`: runs a program with Treadle in flash-attn's place."""

import argparse
import runpy
import sys
from pathlib import Path

from treadle.compat import install


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m treadle.compat",
        usage="%(prog)s (script.py | -m module) [argument ...]",
        description="Runs a program with Treadle in flash-attn's place.",
    )
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module")
    parser.add_argument("program")
    # All that follows the program is its own, even "--" and "--help".
    own = 2 if words[:1] == ["-m"] else 1
    args = parser.parse_args(words[:own])
    sys.argv = [args.program, *words[own:]]

    if args.is_module:
        install()
        runpy.run_module(args.program, run_name="__main__", alter_sys=True)
        return
    if not Path(args.program).exists():
        parser.error(f"there is no file {args.program}")
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(args.program).resolve().parent)  # as Python itself would have it
    install()
    runpy.run_path(args.program, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
