"""PyTorch models under `emu.torch.emulate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

import emu.torch
from benchmarks import timing
from benchmarks.timing import figure, heading, ratio_row, row, threads

TOKENS = torch.randint(30_000, (1, 128), generator=torch.Generator().manual_seed(0))


class Idle(TorchDispatchMode):
    """What it costs only to be shown each op."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def emulated(work: Callable[..., object], *args: Any) -> None:
    with emu.torch.emulate("h100", strict=True):
        work(*args)


def in_both_types(name: str) -> list[Any]:
    return [AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]


def billion(dtype: torch.dtype) -> Any:
    """A Llama of 1.03 billion parameters, with seeded weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(tie_word_embeddings=True, **sizes), dtype=dtype)


@torch.no_grad()
def main() -> None:
    heading("PyTorch, bf16 on h100", "Work", "Time", "Beside", "Ratio")
    wide, narrow = in_both_types("distilbert/distilgpt2")
    for count in (1, timing.ALL_THREADS):
        with threads(count):
            name = f"distilgpt2, 128 tokens, {count} thread(s)"
            ratio_row(name, partial(emulated, narrow, TOKENS), "torch, float32", partial(wide, TOKENS), rounds=2)
    with threads(1):
        decoding()
    wide = billion(torch.float32)
    narrow = billion(torch.bfloat16)
    with threads(1):
        name = "a Llama of a billion parameters, 128 tokens, 1 thread"
        ratio_row(name, partial(emulated, narrow, TOKENS), "torch, float32", partial(wide, TOKENS), rounds=1)
    del wide, narrow
    setup = "from benchmarks.pytorch import *; model = billion(torch.bfloat16)"
    row("its memory beyond its weights", figure(timing.extra_megabytes(setup, "emulated(model, TOKENS)"), "MB"), "", "")


def decoding() -> None:
    wide, narrow = (
        partial(model.generate, TOKENS[:, :5], min_new_tokens=8, max_new_tokens=8, do_sample=False)
        for model in in_both_types("HuggingFaceTB/SmolLM2-135M-Instruct")
    )

    def watched() -> None:
        with Idle():
            wide()

    ratio_row("SmolLM2-135M generating 8 tokens, 1 thread", partial(emulated, narrow), "torch, float32", wide, rounds=2)
    ratio_row("the same natively, under a dispatch mode that does nothing", watched, "torch, float32", wide, rounds=2)
