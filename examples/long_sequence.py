"""Trains one attention layer on a sequence that is sharded over the ranks.

torchrun --standalone --nproc-per-node 2 examples/long_sequence.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import treadle.distributed

HEADS, HEAD_DIM = 4, 64
WIDTH = HEADS * HEAD_DIM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="of the whole sequence")
    parser.add_argument("--method", choices=("ring", "heads"), default="ring")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    gpus = sum(device.type == "cuda" for device in treadle.devices())
    on_gpus = min(gpus, torch.cuda.device_count()) >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # every rank makes the same weights and data, and keeps its own tokens
    project = torch.nn.Linear(WIDTH, 3 * WIDTH).to(device)
    x = treadle.distributed.shard(torch.randn(1, args.tokens, WIDTH), layout="zigzag").to(device)
    optimizer = torch.optim.SGD(project.parameters(), lr=10.0)

    for step in range(args.steps):
        with torch.autocast(device, torch.bfloat16, enabled=on_gpus):
            q, k, v = project(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
            out = treadle.distributed.attention(
                q, k, v, method=args.method, layout="zigzag", causal=True
            )
        loss = (out.flatten(2) - x).square().sum() / (args.tokens * WIDTH)  # this rank's term
        optimizer.zero_grad()
        loss.backward()

        total = loss.detach()
        for term in (total, *(weight.grad for weight in project.parameters())):
            dist.all_reduce(term)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
