"""What SmolLM2-135M loses in bf16, fp8, int8 and nvfp4 on three chips. It needs torch and transformers.

python examples/smollm_accuracy.py [PAGE.html] [--plant]

With --plant, one channel of one layer's input is made an outlier first, in a way that leaves the float model's results
as they were. The report should then name that layer.
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import emu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANTED = "model.layers.15.mlp.down_proj"
TEXT = (
    "A computer cannot hold most real numbers, so it keeps the nearest one that it can. Each such step is small, but a "
    "long calculation takes millions of them, and the order in which they happen changes the answer. For many years "
    "this troubled only the people who forecast the weather or designed bridges. Today it matters to anyone who trains "
    "a language model, because the chips that do the work save time and power by using very short numbers. Some have "
    "only sixteen bits, some eight, and the newest just four. With so few bits, a number needs a scale beside it, much "
    "as a map does, to say how large its units are. If one value in a row is far greater than the rest, the scale must "
    "grow to fit it, and the small values around it are lost. Engineers therefore measure each layer of a model before "
    "they ship it, and leave the most sensitive ones in a wider format."
)


def plant_an_outlier(model: torch.nn.Module, channel: int = 7, factor: float = 4096) -> None:
    """One layer makes the channel that many times larger, and the next reads it that many times smaller."""
    with torch.no_grad():
        model.get_submodule(PLANTED.replace("down_proj", "up_proj")).weight[channel] *= factor
        model.get_submodule(PLANTED).weight[:, channel] /= factor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", default="smollm-accuracy.html")
    parser.add_argument("--plant", action="store_true")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    if options.plant:
        plant_an_outlier(model)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}  # With labels, it returns its loss too.
    report = emu.accuracy(
        model, inputs, targets=["h100", "b200", "mi300x"], precisions=["bf16", "fp8", "int8", "nvfp4"]
    )
    print(report, f"\nPerplexity over {tokens.numel()} tokens:", sep="\n")
    for run in report.to_json()["runs"]:
        loss = run["outputs"].get("loss")
        figures = loss and f"{math.exp(loss['value']):.2f} (float64: {math.exp(loss['reference_value']):.2f})"
        print(f"{run['precision']:6}{run['target']:8}{figures or run['unsupported']}")
    report.save(options.page)
    print(f"wrote {options.page}")


if __name__ == "__main__":
    main()
