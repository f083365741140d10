"""The Python API as a list of promises: public names, their signatures, and classes' bases."""

import ast
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import ModuleType

MODULES = (
    "treadle",
    "treadle.compat",
    "treadle.compat.exllamav3",
    "treadle.compat.fast_hadamard_transform",
    "treadle.compat.flash_attn",
    "treadle.compat.flash_attn.bert_padding",
    "treadle.compat.flash_attn.flash_attn_interface",
    "treadle.compat.flash_attn.flash_blocksparse_attn_interface",
    "treadle.compat.flash_attn.layers.rotary",
    "treadle.compat.sdpa",
    "treadle.distributed",
    "treadle.loading",
    "treadle.transformers",
)


def describe() -> dict[str, str]:
    modules = map(importlib.import_module, MODULES)
    return {name: promise for module in modules for name, promise in describe_module(module)}


def describe_module(module: ModuleType) -> Iterator[tuple[str, str]]:
    own = [name for name, member in vars(module).items() if inspect.getmodule(member) is module]
    for name in filter(_is_public, getattr(module, "__all__", own)):
        path, member = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(member):
            yield from _describe_class(path, member)
        else:
            yield path, _signature(member) if callable(member) else "value"


def why_broken(recorded: str, current: str) -> str | None:
    """Why a program written for `recorded` cannot use `current`, or None if it can."""
    if recorded.startswith("(") and current.startswith("("):
        return next(_signature_breaks(_parse(recorded), _parse(current)), None)
    if recorded.startswith("class") and current.startswith("class"):
        lost = set(recorded.split()) - set(current.split())
        return f"no longer derives from {', '.join(sorted(lost))}" if lost else None
    return "has changed" if current != recorded else None


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__call__", "__getitem__", "__iter__", "__len__")


def _describe_class(path: str, kind: type) -> Iterator[tuple[str, str]]:
    """Leaves out what it inherits from other packages, which changes with their versions."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("treadle")]
    bases = [base for base in kind.__mro__[1:-1] if base in ours or issubclass(base, Exception)]
    yield path, " ".join(["class", *filter(_is_public, (base.__name__ for base in bases))])

    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {name for base in ours for name in vars(base)} | {field.name for field in fields}
    if names & {"__init__", "__new__"} and all(map(_is_public, inspect.signature(kind).parameters)):
        yield f"{path}()", _signature(kind)
    for name in filter(_is_public, sorted(names)):
        member = inspect.getattr_static(kind, name, None)
        is_method = inspect.isroutine(member) and not isinstance(member, functools.cached_property)
        yield f"{path}.{name}", _signature(getattr(kind, name)) if is_method else "value"


def _signature(function: Callable[..., object]) -> str:
    """Without annotations, and with `...` for a default that is no literal."""

    def plain(parameter: Parameter) -> Parameter:
        default = parameter.default
        is_literal = isinstance(default, int | float | str | tuple | None)
        default = default if is_literal or default is Parameter.empty else ...
        return parameter.replace(annotation=Parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(parameter) for parameter in parameters]))


@dataclasses.dataclass(frozen=True)
class _Parameter:
    position: int | None = None
    takes_keyword: bool = False
    default: str | None = None


def _parse(signature: str) -> dict[str, _Parameter]:
    """By name, with "*" and "**" for the variadic ones."""
    arguments = ast.parse(f"lambda {signature[1:-1]}: 0", mode="eval").body.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = {
        argument.arg: _Parameter(
            positional.index(argument) if argument in positional else None,
            argument not in arguments.posonlyargs,
            default and ast.unparse(default),
        )
        for argument, default in zip(
            positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
    }
    if arguments.vararg:
        found["*"] = _Parameter(position=len(positional), default="()")
    if arguments.kwarg:
        found["**"] = _Parameter(default="{}")
    return found


def _signature_breaks(old: dict[str, _Parameter], new: dict[str, _Parameter]) -> Iterator[str]:
    for name, before in old.items():
        if (after := new.get(name)) is None:
            yield f"has lost the parameter {name}"
        elif before.position not in (None, after.position):
            yield f"has moved the parameter {name}"
        elif before.takes_keyword and not after.takes_keyword:
            yield f"no longer takes {name} as a keyword"
        elif before.default not in (None, after.default):
            yield f"has changed the default of {name}"
    for name, parameter in new.items():
        if name not in old and parameter.default is None:
            yield f"has a new parameter {name} with no default"
