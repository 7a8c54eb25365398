"""What `emulate` ran on the model, and what it left to PyTorch."""

from collections import Counter


class Report:
    """`emulated` and `native` count PyTorch's ops by name. `native_products` is a part of `native`."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.emulated: Counter[str] = Counter()
        self.native: Counter[str] = Counter()
        self.native_products: Counter[str] = Counter()
        self.quantized: Counter[str] = Counter()  # With `quantize`: the layers, by their weights' shape.
        self.left_alone: Counter[str] = Counter()  # The layers that the recipe does not suit, with the reason.
        self.evidence: dict[str, str] = {}  # For each unit that was used.

    def __str__(self) -> str:
        def listed(counts: Counter[str]) -> str:
            return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common()) or "nothing"

        lines = [f"emulated: {listed(self.emulated)}"]
        if self.quantized:
            lines.append(f"quantised: {listed(self.quantized)}")
        lines += [f"NOT quantised ({count:,}): {layer}" for layer, count in self.left_alone.items()]
        if self.native_products:
            lines.append(f"matrix products that were NOT emulated: {listed(self.native_products)}")
        lines.append(f"native: {listed(self.native - self.native_products)}")
        lines += [f"evidence for {unit}: {level}" for unit, level in self.evidence.items()]
        return "\n  ".join([f"PyTorch on {self.target}", *lines])

    __repr__ = __str__
