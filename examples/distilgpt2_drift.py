"""How far distilgpt2 in bf16 drifts from float64 on three chips, layer by layer.

pip install '.[torch,plot]' transformers
python examples/distilgpt2_drift.py [PLOT.png]
"""

import copy
import sys

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import emu.torch

MODEL = "distilbert/distilgpt2"
TARGETS = {"a100": "o", "h100": "s", "mi300x": "^"}
TEXT = (
    "A matrix unit multiplies a few numbers at once, lines the products up, drops the bits that do not fit and adds "
    "the rest. Each maker drops them in its own way, so the same model gives slightly different answers on each chip."
)


@torch.no_grad()
def layers_of(model: torch.nn.Module, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    found = {}
    hooks = [
        block.register_forward_hook(lambda _, __, y, number=number: found.update({f"block {number}": y}))
        for number, block in enumerate(model.transformer.h, 1)
    ]
    found["logits"] = model(tokens).logits
    for hook in hooks:
        hook.remove()
    return {name: (y[0] if isinstance(y, tuple) else y).double() for name, y in found.items()}


def drift(values: torch.Tensor, reference: torch.Tensor) -> float:
    """Each token's relative error, averaged. The first token's values are so large that a plain norm shows only it."""
    return float(((values - reference).norm(dim=-1) / reference.norm(dim=-1)).mean())


def main(plot: str = "drift.png") -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    exact = layers_of(copy.deepcopy(model).double(), tokens)  # The same weights, so only the arithmetic differs.
    runs = {}
    for target in TARGETS:
        with emu.torch.emulate(target, strict=True) as report:
            runs[target] = layers_of(model, tokens)
        counts = f"{report.emulated.total()} products emulated, {report.native_products.total()} native"
        print(f"{target}: {counts}; evidence: {', '.join(report.evidence.values())}")
    columns = {target: [drift(runs[target][name], exact[name]) for name in exact] for target in TARGETS}
    columns["h100 to mi300x"] = [drift(runs["h100"][name], runs["mi300x"][name]) for name in exact]

    print(f"\nRelative error against float64, on {tokens.numel()} tokens\n")
    print(f"{'layer':<8}" + "".join(f"{title:>16}" for title in columns))
    for name, *errors in zip(exact, *columns.values(), strict=True):
        print(f"{name:<8}" + "".join(f"{error:>16.3e}" for error in errors))

    axes = (figure := Figure((7, 4), layout="constrained")).subplots()
    for title, errors in columns.items():
        style = (
            {"marker": TARGETS[title], "fillstyle": "none"}
            if title in TARGETS
            else {"color": "grey", "linestyle": "--"}
        )
        axes.plot(list(exact), errors, label=f"{title} to float64" if title in TARGETS else title, **style)
    axes.set(title="distilgpt2 in bf16", ylabel="mean relative error of a token", ylim=0)
    axes.legend()
    figure.savefig(plot, dpi=120)
    print(f"\nwrote {plot}")


if __name__ == "__main__":
    main(*sys.argv[1:])
