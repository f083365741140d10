"""The manual: its Python examples run, its links lead somewhere, and it misses no operation.

The examples of a page run in order, in one namespace. tests/cpp/manual has those in C and C++.
"""

import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from checkpoints import exl3_tensors, write_gguf, write_safetensors
from harness import manual_examples, sample
from treadle._inspection import OPERATIONS
from treadle.reference.weights import random_exl3, random_gguf
from worlds import LOOPBACK

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TOPICS = sorted(ROOT.glob("docs/*.md"))

# `install` changes the process for good, so test_compat_install.py runs this one in another.
RUNS_ELSEWHERE = "from-flash-attn.md"


def name_of(page):
    return str(page.relative_to(ROOT))


# ---- Examples ----


def is_for_gpu(example):
    return any('"cuda"' in line.partition("#")[0] for line in example.splitlines())


def example_cases():
    for page in (README, *TOPICS):
        examples = manual_examples(page) if page.name != RUNS_ELSEWHERE else []
        if on_cpu := [example for example in examples if not is_for_gpu(example)]:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != examples:
            yield pytest.param(page, examples, id=f"{page.name}-cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "examples"), list(example_cases()))
def test_a_pages_examples_run(page, examples, tmp_path, monkeypatch):
    program = "".join(examples)
    for package in ("torch", "transformers"):
        if package in program:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    if "HuggingFaceTB/" in program:
        write_small_model(re.search(r"HuggingFaceTB/[\w.-]+", program)[0])
    if "model.gguf" in program:
        write_small_checkpoints()
    if "init_process_group" in program:
        be_the_only_rank(monkeypatch)
    exec(compile(program, name_of(page), "exec"), {})


WORDS = ["<unk>", "<s>", "</s>", "O", "n", "On"]
WIDTH = 64


def write_small_model(name):
    """Transformers looks for a folder of that name before it would download."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(name)
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(name)


def write_small_checkpoints():
    random = np.random.default_rng(0)
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors = {f"blk.0.{name}.weight": random_gguf(random, "Q8_0", WIDTH, WIDTH) for name in layers}
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[f"{name}.weight"] = sample(WIDTH)
    tensors["token_embd.weight"] = sample((len(WORDS), WIDTH))
    settings = {
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": 1,
        "context_length": 64,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": WORDS,
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1],
        "tokenizer.ggml.merges": ["O n"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    write_gguf("model.gguf", tensors, settings)

    Path("model-exl3").mkdir()
    weight = random_exl3(random, 128, 128, 4, "3inst")
    layer = exl3_tensors("model.layers.0.mlp.down_proj", weight)
    write_safetensors("model-exl3/model.safetensors", layer)


def be_the_only_rank(monkeypatch):
    import torch.distributed as dist

    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)


# ---- Links ----


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """(file, anchor) for each link within the repository."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.skipif(not (ROOT / "src").is_dir(), reason="needs the whole repository")
def test_every_link_leads_somewhere():
    beside_code = [*ROOT.glob("src/**/*.md"), *ROOT.glob("tests/**/*.md")]
    broken = [
        f"{name_of(page)}: {name_of(file)}#{anchor}"
        for page in (README, *TOPICS, *beside_code)
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(TOPICS) - {file for file, _ in links_of(README)} == set()


# ---- Operations ----

PUBLIC = {function.__name__: function for function in OPERATIONS.values()}


def test_every_operation_is_listed_with_the_arguments_that_it_needs():
    def needed(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(p.name for p in parameters if p.default is p.empty and p.name != "self")

    page = prose_of(ROOT / "docs/operations.md")
    listed = re.findall(r"^\| `(?:\w+\.)?(\w+)\((.*?)\)`", page, re.MULTILINE)
    assert dict(listed) == {name: needed(function) for name, function in PUBLIC.items()}


def test_every_operation_is_in_the_support_table():
    """tests/cpp/manual/support_test.cpp checks what the table says of it."""
    first_cells = re.findall(r"^\| (`[^|]*)", prose_of(ROOT / "docs/support.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) >= set(PUBLIC)
