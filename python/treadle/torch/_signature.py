"""The extension module's positional arguments as an operator's flat, named ones, and back.

A signature is written as a PyTorch schema is, with these further types:

    Out        an array that takes a result, or None
    Outs       a tuple of those, with one for each array in the call's lists
    Tensor!    an array that is changed in place, or None
    Cache      an array or a `QuantizedKV`; Cache! is changed in place
    Options    the tuple of attention's rarer options
    Always     a flag that is no argument of the operator, which behaves as if it were set
"""

import operator
from typing import Any

from torch import Tensor

from treadle._quantized import QuantizedKV

Call = dict[str, Any]  # arguments, by name
Field = tuple[str, str]  # type and name

# In the tuple's order, with their defaults.
_OPTIONS = (
    ("SymInt?", "window_left", None),
    ("SymInt?", "window_right", None),
    ("int", "block_queries", 128),
    ("int", "block_keys", 128),
    ("float?", "softcap", None),
    ("Tensor?", "alibi_slopes", None),
    ("Tensor?", "sinks", None),
    ("Tensor?", "bias", None),
    ("Tensor?", "mask", None),
    ("Tensor?", "block_mask", None),
    ("float", "dropout", 0.0),
    ("Tensor?", "seed", None),
    ("Tensor?", "q_lengths", None),
    ("Tensor?", "kv_lengths", None),
    ("Tensor?", "kv_starts", None),
    ("SymInt", "q_offset", 0),
    ("SymInt", "k_offset", 0),
    ("Tensor?", "page_table", None),
    ("int?", "num_splits", None),
    ("bool", "batch_invariant", False),
    ("bool", "deterministic", False),
)
_OPTION_NAMES = tuple(name for _, name, _ in _OPTIONS)
_OPTION_DEFAULTS = tuple(default for _, _, default in _OPTIONS)
_SEED = _OPTION_NAMES.index("seed")


class Signature:
    def __init__(self, text: str) -> None:
        self._parameters = tuple(tuple(parameter.split()) for parameter in text.split(","))
        self.fields = tuple(field for pair in self._parameters for field in _fields_of(*pair))
        self.outs = tuple(name for kind, name in self.fields if kind == "Out")
        self.changed = tuple(name for kind, name in self.fields if kind == "Tensor!")
        self.inputs = tuple(
            name for kind, name in self.fields if kind in ("Tensor", "Tensor?", "Tensor[]")
        )
        self.reals = tuple(name for kind, name in self.fields if kind in ("float", "float?"))
        self.arrays = self.inputs + self.changed + self.outs

    def flatten(self, arguments: tuple[Any, ...]) -> Call:
        call: Call = {}
        for (kind, name), value in zip(self._parameters, arguments, strict=True):
            if kind == "Options":
                call.update(_flat_options(value))
            elif kind in ("Cache", "Cache!"):
                call.update(_flat_cache(name, value))
            elif kind == "Outs":
                call[name] = None if all(x is None for x in value) else value
            else:
                call[name] = value
        return call

    def nest(self, call: Call) -> list[Any]:
        arguments: list[Any] = []
        for kind, name in self._parameters:
            if kind == "Options":
                options = [call[option] for option in _OPTION_NAMES]
                options[_SEED] = seed_of(call["seed"], call["seed_value"])
                arguments.append(tuple(options))
            elif kind in ("Cache", "Cache!"):
                arguments.append(_nested_cache(name, call))
            elif kind == "Tensor[]":
                arguments.append(tuple(call[name]))
            elif kind == "Outs":
                count = sum(len(call[each]) for of, each in self.fields if of == "Tensor[]")
                arguments.append(call.get(name) or (None,) * count)
            else:
                arguments.append(call.get(name, True if kind == "Always" else None))
        return arguments


def seed_of(seed: Tensor | None, seed_value: int | None) -> Tensor | int | None:
    return seed_value if seed is None else seed


def tensors_in(value: Any) -> list[Any]:
    """Of an argument that is a tensor, a list of them, or None."""
    if isinstance(value, (tuple, list)):
        return [x for x in value if x is not None]
    return [] if value is None else [value]


def _fields_of(kind: str, name: str) -> list[Field]:
    if kind == "Options":
        return [*((kind, name) for kind, name, _ in _OPTIONS), ("SymInt?", "seed_value")]
    if kind in ("Cache", "Cache!"):
        values, scales = ("Tensor", "Tensor?") if kind == "Cache" else ("Tensor!", "Tensor!")
        described = [("str?", f"{name}_format"), ("bool", f"{name}_rotated")]
        return [(values, name), (scales, f"{name}_scales"), *described]
    return [] if kind == "Always" else [("Out" if kind == "Outs" else kind, name)]


def _flat_options(options: tuple[Any, ...] | None) -> Call:
    values: tuple[Any, ...] = _OPTION_DEFAULTS if options is None else options
    call = dict(zip(_OPTION_NAMES, values, strict=True))
    seed, call["seed_value"] = call["seed"], None
    if not isinstance(seed, Tensor) and hasattr(seed, "__index__"):
        if not -(2**63) <= seed < 2**63:  # a seed has 64 bits, which a schema holds as signed
            seed = (operator.index(seed) + 2**63) % 2**64 - 2**63
        call["seed"], call["seed_value"] = None, seed
    return call


def _flat_cache(name: str, cache: Any) -> Call:
    parts = cache, None, None, False
    if isinstance(cache, QuantizedKV):
        parts = cache.values, cache.scales, cache.format, cache.rotated  # type: ignore[assignment]
    names = name, f"{name}_scales", f"{name}_format", f"{name}_rotated"
    return dict(zip(names, parts, strict=True))


def _nested_cache(name: str, call: Call) -> Any:
    scales, format = call[f"{name}_scales"], call[f"{name}_format"]
    if scales is None and format is None:
        return call[name]
    return QuantizedKV(call[name], scales, format, call[f"{name}_rotated"])
