"""The pretrained models of the tests, and a few of their tensors for machines with no network.

Run this file to capture those tensors again. Their models are published under Apache-2.0.
"""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import treadle

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
CAPTURED = Path(__file__).parent / "data" / "captured.npz"

SENTENCES = [
    "A loom holds the warp threads under tension.",
    "The weaver presses a treadle, which lifts some of those threads and leaves the others down, "
    "so that the shuttle can carry the weft through the gap between them in a single throw.",
    "Cloth.",
    "In 1804 Joseph Marie Jacquard controlled each thread with a chain of punched cards, one card "
    "for every row of the pattern; Charles Babbage later borrowed the idea for his Analytical "
    "Engine, and Ada Lovelace wrote that it would weave algebra as the loom weaves flowers.",
    "Why does twill drape better than a plain weave of the same yarn?",
    "Each weft thread floats over two or more warp threads, and the floats shift by one from row "
    "to row, which leaves fewer crossings and lets the threads slide.",
]


def load(name):
    """(tokenizer, float32 model). Skips the test if the model is neither online nor cached."""
    transformers = pytest.importorskip("transformers")
    import huggingface_hub as hub

    try:  # once, where loading would retry for minutes
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=20)
        offline = False
    except Exception:
        offline = True
    kind = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    try:
        model = kind.from_pretrained(name, dtype="float32", local_files_only=offline)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=offline)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return tokenizer, model.requires_grad_(False)


def calls_of(operation, model, inputs):
    """Each layer's call of an operation in a patched model, with `args` and `kwargs`."""
    with mock.patch.object(treadle, operation, wraps=getattr(treadle, operation)) as spy:
        model(**inputs)
    return spy.call_args_list


def capture():
    from treadle.transformers import patch

    tokenizer, model = load(DECODER)
    inputs = tokenizer(" ".join(SENTENCES), return_tensors="pt")
    layers = calls_of("attention", patch(model), inputs)
    q, k, v = max((call.args for call in layers), key=lambda qkv: qkv[1].abs().max())
    tensors = {"decoder_q": q[:, :, :3], "decoder_k": k[:, :, :1], "decoder_v": v[:, :, :1]}

    # The first token's activations are thousands of times the others' in one layer.
    calls = (call.args for call in calls_of("gated_linear", model, inputs))
    layers = [[treadle.linear(x, weight) for weight in weights] for x, *weights in calls]
    gate, value = max(layers, key=lambda x: (x[0] * x[1]).abs().max())
    tensors |= {"gate": gate[0, :4], "value": value[0, :4]}

    tokenizer, model = load(ENCODER)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    call = calls_of("attention", patch(model), inputs)[-1]
    q, k, v = call.args
    q = q[inputs["attention_mask"].flatten().bool()]
    tensors |= {"encoder_q": q[:, :2], "encoder_k": k[:, :2], "encoder_v": v[:, :2]}

    arrays = {name: tensor.half().numpy() for name, tensor in tensors.items()}
    np.savez_compressed(CAPTURED, **arrays, encoder_offsets=call.kwargs["cu_seqlens_k"].numpy())


if __name__ == "__main__":
    capture()
