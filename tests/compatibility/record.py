"""Adds what is new in the C ABI and the Python API to their recorded lists, unless one is broken.

    python tests/compatibility/record.py

To break a promise on purpose, which takes a new major version, delete its line first.
"""

import sys
from pathlib import Path
from types import ModuleType

import c_interface
import python_interface

INTERFACES = (c_interface, python_interface)


def list_of(interface: ModuleType) -> Path:
    return Path(__file__).with_name(f"{interface.__name__}.txt")


def recorded(interface: ModuleType) -> dict[str, str]:
    return dict(line.split(": ", 1) for line in list_of(interface).read_text().splitlines())


def breaks(interface: ModuleType, promised: dict[str, str], current: dict[str, str]) -> list[str]:
    """A message for each promise that `current` does not keep."""
    messages = []
    for name, before in promised.items():
        if name not in current:
            messages.append(f"{name} is gone\n  was {before}")
        elif reason := interface.why_broken(before, current[name]):
            messages.append(f"{name} {reason}\n  was {before}\n  now {current[name]}")
    return messages


def main() -> int:
    for interface in INTERFACES:
        promised, current, path = recorded(interface), interface.describe(), list_of(interface)
        if messages := breaks(interface, promised, current):
            print(*messages, f"{path} is left as it was.", sep="\n", file=sys.stderr)
            return 1
        path.write_text("".join(f"{name}: {promise}\n" for name, promise in current.items()))
        print(f"{path}: {len(current)} promises, of which {len(current) - len(promised)} are new")
    return 0


if __name__ == "__main__":
    sys.exit(main())
