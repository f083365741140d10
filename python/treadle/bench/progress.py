"""The progress display, on standard error."""

import shutil
import sys
import time

_BAR_WIDTH = 20


class Progress:
    """On a terminal, one line that is redrawn. In a log, a line for each stage."""

    def __init__(self, total: int) -> None:
        self.done = 0
        self._total = total
        self._start = time.monotonic()
        self._is_terminal = sys.stderr.isatty()

    def begin(self, stage: str) -> None:
        if self._is_terminal:
            self.show(stage)
        else:
            print(self._line(stage), file=sys.stderr, flush=True)

    def show(self, step: str) -> None:
        self._redraw(self._line(step))

    def clear(self) -> None:
        self._redraw("")

    close = clear

    def _line(self, activity: str) -> str:
        bar = ("#" * (_BAR_WIDTH * self.done // self._total)).ljust(_BAR_WIDTH, "-")
        elapsed = time.monotonic() - self._start
        return f"[{bar}] {self.done}/{self._total}  {elapsed:.0f} s  {activity}"

    def _redraw(self, line: str) -> None:
        if self._is_terminal:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
