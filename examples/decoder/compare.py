"""Times treadle_decoder and Transformers in turns, on the same checkpoint and CPU threads."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time

import torch
import transformers
from chat import folder_of

PROMPT = list(range(100, 132))  # clear of the special tokens

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_rate(model: transformers.PreTrainedModel, steps: int) -> float:
    clock = Clock()
    options = {"max_new_tokens": 1 + steps, "eos_token_id": None, "do_sample": False}
    with torch.inference_mode():
        model.generate(torch.tensor([PROMPT]), streamer=clock, **options)
    return steps / (clock.times[-1] - clock.times[1])


def decoder_rate(decoder: str, folder: str, steps: int, threads: int) -> float:
    command = [decoder, "--tokens", str(1 + steps), folder, *map(str, PROMPT)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return float(result.stderr.split()[-2])


def compare(folder: str, args: argparse.Namespace) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    for threads in args.threads:
        torch.set_num_threads(threads)
        transformers_rate(model, 2)  # which pages the weights in
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(decoder_rate(args.decoder, folder, args.steps, threads))
            theirs.append(transformers_rate(model, args.steps))
        rate, peer = statistics.median(ours), statistics.median(theirs)
        print(
            f"{model.dtype}, {threads} threads: decoder {rate:.1f} tokens/s, "
            f"Transformers {peer:.1f}: {rate / peer:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decoder", help="the path of treadle_decoder")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a hub name, a folder, or 'random' for the default's shapes with random weights",
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--steps", type=int, default=64, help="timed, after the prompt's")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    if args.model != "random":
        return compare(folder_of(args.model), args)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**SMOLLM2_135M)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        compare(folder, args)


if __name__ == "__main__":
    main()
