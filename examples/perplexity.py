"""Measures how far quantizing a pretrained model's weights moves its predictions of a text."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from cache_quality import predict, read_text

import treadle.transformers


@torch.no_grad()  # type: ignore[untyped-decorator]
def report(model: Any, tokens: torch.Tensor) -> None:
    print("| Weights | MB | KL divergence | Same top token | Perplexity |")
    print("|---|--:|--:|--:|--:|")
    for type in (None, "Q8_0", "Q4_0"):
        patched = treadle.transformers.patch(copy.deepcopy(model), quantize=type)
        got = predict(patched, tokens, treadle.transformers.Cache())
        if type is None:
            expected = got
        divergence = torch.nn.functional.kl_div(
            got, expected, reduction="batchmean", log_target=True
        )
        agreement = (got.argmax(-1) == expected.argmax(-1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(got[:-1], tokens[1:]).exp()
        print(
            f"| {type or 'float32'} | {patched.get_memory_footprint() / 1e6:.0f} "
            f"| {divergence:.5f} | {agreement:.1%} | {perplexity:.2f} |",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    add("--tokens", type=int, default=4096, help="the most tokens to read")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available() and any(d.type == "cuda" for d in treadle.devices())
    device = "cuda" if on_gpu else "cpu"
    try:
        text = read_text(args.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        # In float32, so that the weights are all that differs.
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except OSError as error:
        print(f"The text or {args.model} could not be read: {error}", file=sys.stderr)
        return 1

    tokens = tokenizer(text, return_tensors="pt").input_ids[0, : args.tokens]
    print(f"{args.model} on {len(tokens):,} tokens of {args.text.name} ({device})\n")
    report(model.to(device), tokens.to(device))
    return 0


if __name__ == "__main__":
    sys.exit(main())
