"""The C ABI as a list of promises: functions, constants, and each struct's layout and defaults."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cffi

import treadle

HEADER = Path(__file__).parents[2] / "include/treadle/treadle.h"

_AT_LEAST = re.compile(r"at least (\d+)")


def describe(header: str | None = None) -> dict[str, str]:
    """What a header, by default today's, declares and the built library exports."""
    ffi = cffi.FFI()
    ffi.cdef(_declarations(header or HEADER.read_text()))
    library = ffi.dlopen(str(next(Path(treadle.__file__).parent.glob("libtreadle.*"))))

    found = {}
    for name in dir(library):
        member = getattr(library, name, None)  # None if it is not exported
        if isinstance(member, int):
            found[name] = f"at least {member}" if name.startswith("TREADLE_MAX_") else str(member)
        elif member is not None:
            found[name] = ffi.typeof(member).cname.replace("(*)", " ")
    for name in ffi.list_types()[0]:
        found.update(_describe_type(ffi, library, name))
    return found


def why_broken(recorded: str, current: str) -> str | None:
    """Why a program built for `recorded` cannot use `current`, or None if it can."""
    bounds = _AT_LEAST.match(recorded), _AT_LEAST.match(current)
    if bounds[0] and bounds[1]:
        return "has shrunk" if int(bounds[1][1]) < int(bounds[0][1]) else None
    return "has changed" if current != recorded else None


def _declarations(header: str) -> str:
    """cffi has no preprocessor, so numbers become enumerators and other directives go."""
    header = re.sub(r"(?s)/\*.*?\*/|#ifdef __cplusplus.*?#endif", "", header)
    header = re.sub(
        r"(?m)^#define (TREADLE_(?!API|VERSION)\w+) +(\S.*)", r"enum {\1 = \2};", header
    )
    return re.sub(r"(?m)^#.*|TREADLE_API", "", header)


def _describe_type(ffi: Any, library: Any, name: str) -> Iterator[tuple[str, str]]:
    kind = ffi.typeof(name)
    if kind.cname != name:
        yield name, f"the same as {kind.cname}"
    elif kind.kind == "enum":
        yield name, f"{ffi.sizeof(kind)} bytes"
    elif kind.fields is not None:
        can_grow = kind.fields[0][0] == "struct_size"
        yield name, f"{'at least ' * can_grow}{ffi.sizeof(kind)} bytes"
        defaults = _defaults(ffi, library, name)
        for member, field in kind.fields:
            if member != "reserved":  # a later release may give it a name and a meaning
                default = f", default {defaults[member]}" if member in defaults else ""
                yield f"{name}.{member}", f"{field.type.cname} at {field.offset}{default}"


def _defaults(ffi: Any, library: Any, name: str) -> dict[str, object]:
    """The fields that a struct's `_init` function does not leave zero."""
    struct = ffi.new(f"{name} *")
    if initialise := getattr(library, f"{name}_init", None):
        initialise(struct, ffi.sizeof(name))
    defaults = {}
    for member, field in ffi.typeof(name).fields[1:]:
        if any(ffi.buffer(struct)[field.offset : field.offset + ffi.sizeof(field.type)]):
            value = getattr(struct, member)
            defaults[member] = list(value) if field.type.kind == "array" else value
    return defaults
