"""What the examples that measure a pretrained model on a text share."""

import argparse
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import treadle.transformers

TEXT = Path(__file__).with_name("opticks.txt")
TOKENS_AT_ONCE = 512


def best_device() -> str:
    on_gpu = torch.cuda.is_available() and any(d.type == "cuda" for d in treadle.devices())
    return "cuda" if on_gpu else "cpu"


def read_text(path: Path) -> str:
    """The file's paragraphs, each on one line."""
    paragraphs = path.read_text(encoding="utf-8").split("\n\n")
    return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def model_and_tokens(description: str) -> tuple[Any, torch.Tensor]:
    """As the command line asks. The model is float32, so that only what is measured is rounded."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, default=TEXT)
    add("--tokens", type=int, default=4096, help="the most tokens to read")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error(f"--tokens is {args.tokens}, but must be at least 2")

    try:
        text = read_text(args.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, UnicodeError) as error:
        sys.exit(f"{args.text} or {args.model} could not be read: {error}")

    tokens, device = tokenizer(text, return_tensors="pt").input_ids[0, : args.tokens], best_device()
    if len(tokens) < 2:
        sys.exit(f"{args.text} must hold at least 2 tokens")
    print(f"{args.model} on {len(tokens):,} tokens of {args.text.name} ({device})\n")
    return model.to(device).requires_grad_(False), tokens.to(device)


def predict(model: Any, tokens: torch.Tensor, cache: treadle.transformers.Cache) -> torch.Tensor:
    """[tokens, vocabulary] of log-probabilities. Every key and value is read from the cache."""
    pieces = tokens[None].split(TOKENS_AT_ONCE, dim=1)
    # Transformers is renaming the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits = (model(piece, **{name: cache}).logits[0] for piece in pieces)
    return torch.cat([x.log_softmax(-1) for x in logits])


def comparison(got: torch.Tensor, expected: torch.Tensor, tokens: torch.Tensor) -> str:
    """Three cells of a table: the KL divergence, the share of equal top tokens, the perplexity."""
    divergence = torch.nn.functional.kl_div(got, expected, reduction="batchmean", log_target=True)
    agreement = (got.argmax(-1) == expected.argmax(-1)).float().mean()
    perplexity = torch.nn.functional.nll_loss(got[:-1], tokens[1:]).exp()
    return f"{divergence:.5f} | {agreement:.1%} | {perplexity:.2f}"
