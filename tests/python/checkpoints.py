"""Writes tiny checkpoints with the formats' own packages, and skips a test that lacks them."""

import numpy as np
import pytest

import treadle

MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def write_gguf(path, tensors, settings=(), architecture="llama", **options):
    """A tensor is an array, a `GgufWeight`, or (bytes, the name of their type)."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(settings).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[list] = writer.add_array
        add[type(value)](key if key.startswith("tokenizer") else f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        if isinstance(tensor, treadle.GgufWeight):
            tensor = tensor.blocks, tensor.type
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(path, tensors):
    pytest.importorskip("safetensors.numpy").save_file(tensors, path)
    return path


def exl3_tensors(layer, weight):
    """An `Exl3Weight` by the names that a file gives its parts."""
    parts = {"trellis": weight.trellis, "suh": weight.suh, "svh": weight.svh}
    if weight.codebook in MULTIPLIERS:
        parts[weight.codebook] = np.array(MULTIPLIERS[weight.codebook], np.uint32).view(np.int32)
    return {f"{layer}.{suffix}": part for suffix, part in parts.items()}
