"""`make sanitize` would pass just as well on a package with no checks in it."""

import re
from pathlib import Path

import treadle


def test_the_loaded_libraries_are_sanitized():
    assert treadle.devices()
    maps = Path("/proc/self/maps").read_text()
    libraries = set(re.findall(r"/.*/(?:libtreadle|treadle/_native)\..*", maps))
    assert len(libraries) == 2
    for library in libraries:
        for hook in (b"__asan_report", b"__ubsan_handle"):
            assert Path(library).read_bytes().count(hook), library
