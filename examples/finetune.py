"""Fine-tunes a pretrained model on a text, with Treadle and without, and plots both loss curves."""

import argparse
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

import torch
import transformers
from evaluation import TEXT, best_device, read_text

import treadle.transformers

# Of the plot, in pixels.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 300, 50, 620, 40, 255
STYLES = {
    "stock": 'stroke="#f0a860" stroke-width="6"',
    "Treadle": 'stroke="#1d4f91" stroke-width="1.5"',
}


def train(model: Any, batches: torch.Tensor, label: str) -> list[float]:
    """The loss on each batch, before the step that learns from it."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    losses = []
    for step, tokens in enumerate(batches, 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"{label:8} step {step:3}  loss {losses[-1]:.4f}", flush=True)
    return losses


def plot(curves: dict[str, list[float]], title: str) -> str:
    """An SVG picture."""
    losses = [loss for curve in curves.values() for loss in curve]
    low, high = math.floor(min(losses)), math.floor(max(losses)) + 1
    steps = len(losses) // len(curves)

    def x(step: int) -> str:
        return f"{LEFT + (RIGHT - LEFT) * (step - 1) / max(steps - 1, 1):.1f}"

    def y(loss: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (loss - low) / (high - low):.1f}"

    def text(x: object, y: object, words: object, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" dy="4" text-anchor="{anchor}">{escape(str(words))}</text>'

    parts = [text(LEFT, 18, title, "start"), text(WIDTH // 2, HEIGHT - 12, "step")]
    for loss in range(low, high + 1):
        parts.append(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 10, y(loss), loss, "end"))
    every = max(steps // 6, 1)
    parts += [text(x(step), BOTTOM + 14, step) for step in range(every, steps + 1, every)]
    for row, (label, curve) in enumerate(curves.items(), 1):
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(curve, 1))
        line = f'fill="none" stroke-linejoin="round" {STYLES[label]}'
        parts.append(f'<polyline points="{points}" {line}/>')
        parts.append(f'<path d="M{RIGHT - 90} {TOP + 18 * row}h30" {line}/>')
        parts.append(text(RIGHT - 52, TOP + 18 * row, label, "start"))
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, default=TEXT)
    add("--steps", type=int, default=30)
    add("--tokens", type=int, default=32, help="in each step")
    add("--plot", type=Path, default=Path("finetune.svg"))
    args = parser.parse_args()
    if args.steps < 1 or args.tokens < 2:
        parser.error("--steps must be at least 1, and --tokens at least 2")

    device = best_device()

    def load() -> Any:
        kind = transformers.AutoModelForCausalLM
        model = kind.from_pretrained(args.model, dtype=torch.float32, attn_implementation="sdpa")
        return model.to(device)

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = tokenizer(read_text(args.text), return_tensors="pt").input_ids[0]
        model = load()
    except OSError as error:
        print(f"The text or {args.model} could not be read: {error}", file=sys.stderr)
        return 1
    if len(tokens) < args.tokens:
        parser.error(f"--tokens is {args.tokens}, but the text has only {len(tokens)}")

    # Three passes over the same pieces, so that the loss falls within a few steps.
    pieces = tokens.unfold(0, args.tokens, args.tokens)[: math.ceil(args.steps / 3)]
    batches = pieces[torch.arange(args.steps) % len(pieces), None].to(device)
    curves = {"stock": train(model, batches, "stock")}
    model = treadle.transformers.patch(load())
    curves["Treadle"] = train(model, batches, "Treadle")

    gap = max(abs(ours - theirs) for ours, theirs in zip(*curves.values(), strict=True))
    args.plot.write_text(plot(curves, f"Training loss of {args.model} ({device})"), "utf-8")
    print(f"The curves differ by at most {gap:.2g}. They are in {args.plot}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
