"""Measures how far quantizing a pretrained model's weights moves its predictions of a text."""

import copy

from evaluation import comparison, model_and_tokens, predict

from treadle.transformers import Cache, patch


def main() -> None:
    model, tokens = model_and_tokens(__doc__)
    print("| Weights | MB | KL divergence | Same top token | Perplexity |")
    print("|---|--:|--:|--:|--:|")
    for type in (None, "Q8_0", "Q4_0"):
        patched = patch(copy.deepcopy(model), quantize=type)
        got = predict(patched, tokens, Cache())
        if type is None:
            expected = got
        size, cells = patched.get_memory_footprint(), comparison(got, expected, tokens)
        print(f"| {type or 'float32'} | {size / 1e6:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
