"""Turns a prompt into token ids for treadle_decoder, and the ids that it prints into text."""

import argparse
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import transformers


def folder_of(model: str) -> str:
    if Path(model).is_dir():
        return model
    files = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]
    return huggingface_hub.snapshot_download(model, allow_patterns=files)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decoder", help="the path of treadle_decoder")
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences how a loom works.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens to generate")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()

    folder = folder_of(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        inputs = tokenizer(args.prompt)

    options = ["--tokens", args.tokens, "--stop", tokenizer.eos_token_id]
    options += ["--gpu"] if args.gpu else []
    command = [str(word) for word in (args.decoder, *options, folder, *inputs["input_ids"])]
    printer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as decoder:
        for line in decoder.stdout:
            printer.put(np.array([int(line)]))
        printer.end()
        sys.stderr.write(decoder.stderr.read().decode())  # the speed, or an error
    return decoder.returncode


if __name__ == "__main__":
    sys.exit(main())
