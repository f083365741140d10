"""Reads layers from GGUF and safetensors files, and keeps quantized weights as they are stored."""

import os
from pathlib import Path

from treadle.loading._checkpoint import Checkpoint, Layer
from treadle.loading._gguf import GgufCheckpoint
from treadle.loading._safetensors import SafetensorsCheckpoint

__all__ = [
    "Checkpoint",
    "GgufCheckpoint",
    "Layer",
    "SafetensorsCheckpoint",
    "load_layer",
    "open_checkpoint",
]


def open_checkpoint(path: str | os.PathLike[str], *, device: object = None) -> Checkpoint:
    """A GGUF file, a safetensors file, or a folder of safetensors files.

    Its arrays are NumPy's, or with a `device` PyTorch's.
    """
    path = Path(path)
    if path.is_dir() or path.suffix == ".safetensors":
        return SafetensorsCheckpoint(path, device=device)
    return GgufCheckpoint(path, device=device)


def load_layer(
    path: str | os.PathLike[str],
    name: str,
    *,
    shape: tuple[int, int] | None = None,
    device: object = None,
) -> Layer:
    """`Checkpoint.layer` of `open_checkpoint`, for a program that needs only one."""
    return open_checkpoint(path, device=device).layer(name, shape)
