"""Today's interfaces keep every recorded promise, and the check tells breaks from additions."""

from types import ModuleType

import pytest

import c_interface
import python_interface
from record import INTERFACES, breaks, list_of, recorded


@pytest.mark.parametrize("interface", INTERFACES, ids=lambda interface: interface.__name__)
def test_every_recorded_promise_is_kept(interface):
    promised = recorded(interface)
    assert promised
    if messages := breaks(interface, promised, interface.describe()):
        heading = f"This breaks programs that rely on {list_of(interface).name}:"
        pytest.fail("\n".join([heading, *messages]), pytrace=False)


def first_break(interface, before, after):
    return next((text.splitlines()[0] for text in breaks(interface, before, after)), None)


HEADER = """
#define TREADLE_MAX_RANK 8
enum { TREADLE_CPU = 1 };
const char* treadle_version(void);
typedef struct { int32_t type; int32_t reserved; } treadle_device;
typedef struct { size_t struct_size; int64_t first; int64_t last; } treadle_example_args;
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("last;", "last; double added;", None),
        ("reserved;", "index;", None),
        ("CPU = 1", "CPU = 1, TREADLE_CUDA = 2", None),
        ("RANK 8", "RANK 9", None),
        ("RANK 8", "RANK 7", "TREADLE_MAX_RANK has shrunk"),
        ("CPU = 1", "CPU = 0", "TREADLE_CPU has changed"),
        ("version(void)", "version(int)", "treadle_version has changed"),
        ("treadle_version", "treadle_release", "treadle_version is gone"),
        ("first;", "first; double added;", "treadle_example_args.last has changed"),
        ("int64_t last", "double last", "treadle_example_args.last has changed"),
        ("int64_t last;", "", "treadle_example_args has shrunk"),
        ("reserved;", "reserved; int32_t added;", "treadle_device has changed"),
    ],
)
def test_an_edit_of_the_c_header_is_judged(old, new, message):
    before, after = map(c_interface.describe, (HEADER, HEADER.replace(old, new)))
    assert first_break(c_interface, before, after) == message


def test_a_function_that_is_declared_but_not_exported_does_not_count():
    assert c_interface.describe("void treadle_absent(void);") == {}


MODULE = """
__all__ = ["f", "Error"]
def f(x, dim=-1, *, out=None): ...
class Error(ValueError):
    def explain(self): ...
"""


def describe_source(source):
    module = ModuleType("treadle")
    exec(source, vars(module))
    return dict(python_interface.describe_module(module))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("*, ", "*, added=0, ", None),
        ("*, ", "", None),
        ("x, ", "x: int = 0, ", None),
        ("(ValueError)", "(ValueError, TypeError)", None),
        ('"f", ', "", "treadle.f is gone"),
        ("dim", "axis", "treadle.f has lost the parameter dim"),
        ("x, ", "x, added=0, ", "treadle.f has moved the parameter dim"),
        ("dim=-1, *", "*, dim=-1", "treadle.f has moved the parameter dim"),
        ("x, ", "x, /, ", "treadle.f no longer takes x as a keyword"),
        ("-1", "0", "treadle.f has changed the default of dim"),
        ("out=None", "out", "treadle.f has changed the default of out"),
        ("*, ", "*, added, ", "treadle.f has a new parameter added with no default"),
        ("ValueError", "TypeError", "treadle.Error no longer derives from ValueError"),
        ("explain", "describe", "treadle.Error.explain is gone"),
        ("    def", "    @property\n    def", "treadle.Error.explain has changed"),
    ],
)
def test_an_edit_of_a_python_module_is_judged(old, new, message):
    before, after = map(describe_source, (MODULE, MODULE.replace(old, new)))
    assert first_break(python_interface, before, after) == message
