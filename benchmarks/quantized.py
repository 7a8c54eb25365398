"""The accuracy report, and a model that torchao has quantised."""

import copy
from functools import partial

import torch
from torchao import quantization
from transformers import AutoModelForCausalLM

import emu
from benchmarks.timing import heading, ratio_row, threads


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    tokens = torch.randint(40_000, (1, 128), generator=torch.Generator().manual_seed(0))

    def emulated(recipe: str | None) -> None:
        with emu.torch.emulate("h100", quantize=recipe):
            model(tokens, use_cache=False)

    heading("SmolLM2-135M quantised, 128 tokens on h100, on one thread", "Work", "Time", "Beside", "Ratio")
    with threads(1):
        for precisions in (["bf16"], ["fp8"], ["int8"]):
            inputs, recipe = {"input_ids": tokens, "use_cache": False}, precisions[0].removeprefix("bf16") or None
            report = partial(emu.accuracy, model, inputs, targets=["h100"], precisions=precisions)
            ratio_row(f"`accuracy` in {precisions[0]}", report, "a forward pass", partial(emulated, recipe), rounds=1)
        with emu.device("h100", strict=True):
            wide, tokens = model.cuda(), tokens.cuda()
            narrow = copy.deepcopy(wide)
            recipe = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
            quantization.quantize_(narrow.model, recipe)
            ratio_row("torchao's float8", partial(narrow, tokens), "bf16", partial(wide, tokens), rounds=1)
