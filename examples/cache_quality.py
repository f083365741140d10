"""Measures how far each cache format moves a pretrained model's predictions of a text."""

import argparse
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import treadle.transformers

TOKENS_AT_ONCE = 512


def read_text(path: Path) -> str:
    """The file's paragraphs, each on one line."""
    paragraphs = path.read_text(encoding="utf-8").split("\n\n")
    return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def predict(model: Any, tokens: torch.Tensor, cache: treadle.transformers.Cache) -> torch.Tensor:
    """[tokens, vocabulary] of log-probabilities. Every key and value is read from the cache."""
    pieces = tokens[None].split(TOKENS_AT_ONCE, dim=1)
    # Transformers is renaming the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits = (model(piece, **{name: cache}).logits[0] for piece in pieces)
    return torch.cat([x.log_softmax(-1) for x in logits])


@torch.no_grad()  # type: ignore[untyped-decorator]
def report(model: Any, tokens: torch.Tensor) -> None:
    plain = treadle.transformers.Cache(dtype=torch.float16)
    expected = predict(model, tokens, plain)

    def show(name: str, rotated: str, cache: treadle.transformers.Cache, got: torch.Tensor) -> None:
        divergence = torch.nn.functional.kl_div(
            got, expected, reduction="batchmean", log_target=True
        )
        agreement = (got.argmax(-1) == expected.argmax(-1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(got[:-1], tokens[1:]).exp()
        print(
            f"| {name} | {rotated} | {16 * cache.nbytes / plain.nbytes:g} | {divergence:.5f} "
            f"| {agreement:.1%} | {perplexity:.2f} |",
            flush=True,
        )

    print("| Format | Rotated | Bits | KL divergence | Same top token | Perplexity |")
    print("|---|---|--:|--:|--:|--:|")
    show("float16", "", plain, expected)
    for format in ("int8", "fp8", ("int8", "int4"), "int4"):
        name = format if isinstance(format, str) else f"{format[0]} keys, {format[1]} values"
        for rotated in (False, True):
            cache = treadle.transformers.Cache(format, rotated=rotated)
            show(name, "yes" if rotated else "no", cache, predict(model, tokens, cache))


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
        # In float32, so that the cache is all that differs.
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except OSError as error:
        print(f"The text or {args.model} could not be read: {error}", file=sys.stderr)
        return 1

    tokens = tokenizer(text, return_tensors="pt").input_ids[0, : args.tokens]
    print(f"{args.model} on {len(tokens):,} tokens of {args.text.name} ({device})\n")
    report(treadle.transformers.patch(model.to(device)), tokens.to(device))
    return 0


if __name__ == "__main__":
    sys.exit(main())
