"""Measures how far each cache format moves a pretrained model's predictions of a text."""

import torch
from evaluation import comparison, model_and_tokens, predict

from treadle.transformers import Cache, patch


def main() -> None:
    model, tokens = model_and_tokens(__doc__)
    plain = Cache(dtype=torch.float16)
    expected = predict(patch(model), tokens, plain)

    def show(name: str, rotated: str, cache: Cache, got: torch.Tensor) -> None:
        bits, cells = 16 * cache.nbytes / plain.nbytes, comparison(got, expected, tokens)
        print(f"| {name} | {rotated} | {bits:g} | {cells} |", flush=True)

    print("| Format | Rotated | Bits | KL divergence | Same top token | Perplexity |")
    print("|---|---|--:|--:|--:|--:|")
    show("float16", "", plain, expected)
    for format in ("int8", "fp8", ("int8", "int4"), "int4"):
        name = format if isinstance(format, str) else f"{format[0]} keys, {format[1]} values"
        for rotated in (False, True):
            cache = Cache(format, rotated=rotated)
            show(name, "yes" if rotated else "no", cache, predict(model, tokens, cache))


if __name__ == "__main__":
    main()
