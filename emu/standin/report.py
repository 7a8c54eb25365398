"""What ran on the stand-in GPU, and how far its bits are the device's."""

from collections import Counter
from typing import Any

from emu.ptx import report as compiled

_COUNTS = ("emulated", "in_gpu_order", "native", "native_arithmetic", "native_products", "evidence")


class Report(compiled.Report):
    """The members of Triton's report, and of PyTorch's. Only work on the device's tensors is counted.

    `native` counts every op that PyTorch's CPU code ran. `native_arithmetic` is the part of it that rounds or draws
    random numbers, and so may differ from the device. `native_products` is a part of that.
    """

    def __init__(self, target: str) -> None:
        super().__init__(target, "PyTorch and Triton")
        self.emulated: Counter[str] = Counter()
        self.native: Counter[str] = Counter()
        self.native_arithmetic: Counter[str] = Counter()
        self.native_products: Counter[str] = Counter()
        self.in_gpu_order: Counter[str] = Counter()  # The ops that followed the steps of PyTorch's CUDA kernels.
        self.evidence: dict[str, str] = {}  # For each unit that PyTorch's products used.

    def warn_once(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    @property
    def is_exact(self) -> bool:
        """Whether something ran, all of it was modelled, and PyTorch's own ops rounded nothing.

        A product of floats is not exact, though it ran on the chip's unit: on a device, a library orders its sum.
        """
        has_rounded = self.native_arithmetic or self.in_gpu_order or self.emulated.keys() - {"_int_mm"}
        return bool(self.launches or self.emulated) and not self.not_modelled and not has_rounded

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {name: dict(getattr(self, name)) for name in _COUNTS}

    def include(self, document: dict[str, Any]) -> None:
        """Adds what `to_json` gave in another process."""
        for name in ("exact", "not_modelled", *_COUNTS):
            getattr(self, name).update(document[name])
        self.launches += [compiled.Launch(**launch) for launch in document["launches"]]
        self.warnings += document["warnings"]

    def __str__(self) -> str:
        return self.text(lists_launches=True)

    __repr__ = __str__

    def text(self, *, lists_launches: bool) -> str:
        """Without `lists_launches`, a kernel's launches are only counted. A test suite has thousands."""
        if lists_launches:
            launches = _counted(Counter(map(compiled.describe, self.launches)))
        else:
            kinds = Counter(f"{launch.kernel}; evidence: {launch.evidence}" for launch in self.launches)
            launches = _counted(kinds)
        units = [f"{unit}; evidence: {level}" for unit, level in self.evidence.items()]
        sections = {
            "launches": launches,
            "bit-exact": _counted(self.exact),
            "PyTorch's products, on the chip's units (a GPU's library may split the sum, and get other bits)": [
                *_listed(self.emulated),
                *units,
            ],
            "in the order of PyTorch's CUDA kernels (as in 2.11; evidence: published)": _listed(self.in_gpu_order),
            "PyTorch's products that were NOT emulated": _listed(self.native_products),
            "PyTorch's CPU code, whose bits may not be the device's": _listed(
                self.native_arithmetic - self.native_products
            ),
            "not modelled": _counted(self.not_modelled),
            "warnings": _counted(Counter(self.warnings)),
        }
        lines = [f"The stand-in for {self.target}: {self._verdict()}"]
        for title, entries in sections.items():
            if entries:
                lines += [f"  {title}:", *(f"    {entry}" for entry in entries)]
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.is_exact:
            return "exact"
        if self.launches and not self.not_modelled:
            return "the kernels were exact; PyTorch's own ops may not be"
        if self.launches or self.not_modelled or self.native_arithmetic or self.emulated or self.in_gpu_order:
            return "not exact"
        return "no arithmetic ran on it"


def _counted(counts: Counter[str]) -> list[str]:
    return [text + (f" ({count:,} times)" if count > 1 else "") for text, count in counts.items()]


def _listed(counts: Counter[str]) -> list[str]:
    """One line, or none."""
    return [", ".join(f"{name} ({count:,})" for name, count in counts.most_common())] if counts else []
