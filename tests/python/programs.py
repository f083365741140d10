"""Runs Python in a process of its own, which can import whatever the tests can."""

import os
import subprocess
import sys
from pathlib import Path


def python(*words, folder=None, **variables):
    """The finished process. `variables` are added to its environment."""
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, env=environment, cwd=folder, text=True, capture_output=True, timeout=600
    )


def output_of(*words, **options):
    """What a program prints, which must succeed."""
    __tracebackhide__ = True
    done = python(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
