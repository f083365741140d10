"""Generates text with a pretrained model whose attention, linear layers and MLPs run on Treadle."""

import argparse
import sys

import torch
import transformers

import treadle.transformers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences how a loom works.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens to generate")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available() and any(d.type == "cuda" for d in treadle.devices())
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    except OSError as error:
        print(f"{args.model} could not be downloaded or read: {error}", file=sys.stderr)
        return 1

    treadle.transformers.patch(model.to(device))

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    print(f"\n{args.model} on Treadle ({device}, {dtype})\n> {args.prompt}")
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(
        **inputs.to(device), max_new_tokens=args.tokens, do_sample=False, streamer=printer
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
