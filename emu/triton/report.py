"""What an emulated run can claim."""

from collections import Counter


class Report:
    """`exact` and `not_modelled` count the floating-point operations that ran, by description."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.exact: Counter[str] = Counter()
        self.not_modelled: Counter[str] = Counter()

    @property
    def is_exact(self) -> bool:
        return not self.not_modelled

    def __str__(self) -> str:
        lines = [f"Triton on {self.target}"]
        for title, counts in (("bit-exact", self.exact), ("not modelled", self.not_modelled)):
            lines += [f"  {title}:{'' if counts else ' nothing'}"]
            lines += [f"    {name} ({count:,} times)" for name, count in counts.items()]
        return "\n".join([*lines, "  Any other folding by the compiler is not modelled, and cannot be seen here."])

    __repr__ = __str__
