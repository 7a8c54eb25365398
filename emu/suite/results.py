"""What a case's result holds, and what many of them add up to."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

PASS, FAIL, UNSUPPORTED, PREPARED = "PASS", "FAIL", "UNSUPPORTED", "PREPARED"
INPUT, GOLDEN, EXECUTE, COMPARE = "INPUT_GEN_FAILURE", "GOLDEN_FAILURE", "EXECUTE_FAILURE", "COMPARE_FAILURE"
PREPARE, REPLAY, NO_OUTPUT = "PREPARE_FAILURE", "REPLAY_FAILURE", "NO_OUTPUT"

TIMES = tuple(f"{clock}_{figure}_us" for clock in ("wall", "device") for figure in ("min", "mean", "max"))
COLUMNS = (
    *("testcase_name", "target", "seed", "standard", "precision_status", "failure", "message", "warnings"),
    *("elements", "mismatches", "max_ulp", "precision_metrics", "deterministic_status", "output_sha256"),
    *("calls", *TIMES, "case_seconds", "golden", "evidence", "backend", "device", "files", "reproduce"),
)


def is_failure(status: str) -> bool:
    return status not in (PASS, UNSUPPORTED, PREPARED)


def exit_status(status: str) -> int:
    return 0 if not is_failure(status) else {FAIL: 1, EXECUTE: 3, NO_OUTPUT: 3}.get(status, 2)


@dataclass
class Summary:
    total: int
    disabled: int
    notes: list[str]
    counts: Counter[str] = field(default_factory=Counter)
    evidence: Counter[str] = field(default_factory=Counter)
    flagged: int = 0
    resumed: int = 0
    seconds: float = 0.0

    def add(self, entry: dict[str, Any]) -> None:
        result = entry["result"]
        self.counts[result["precision_status"]] += 1
        self.evidence.update([result["evidence"]] if result["evidence"] else [])
        self.flagged += bool(result["warnings"])
        self.notes += [note for note in entry["notes"] if note not in self.notes and len(self.notes) < 20]

    @property
    def problem(self) -> str | None:
        """Why it does not pass, although no case may have failed."""
        if (done := self.counts.total()) < self.total:
            return f"the run has finished only {done:,} of {self.total:,} cases"
        return "no case could run" if self.counts[UNSUPPORTED] == self.total else None

    @property
    def exit_status(self) -> int:
        return max(map(exit_status, +self.counts), default=0) or (2 if self.problem else 0)

    def headline(self) -> str:
        parts = [f"{count:,} {status}" for status, count in sorted((+self.counts).items(), key=lambda pair: -pair[1])]
        parts += [f"{self.disabled:,} disabled"] * bool(self.disabled)
        return f"{'FAIL' if self.exit_status else 'PASS'}: {', '.join(parts) or 'no results'}"

    def remarks(self) -> list[str]:
        levels = ", ".join(f"{count:,} {level}" for level, count in self.evidence.most_common())
        return [
            *([self.problem] if self.problem else []),
            *[f"{self.flagged:,} case(s) prove little, as their warnings say"] * bool(self.flagged),
            *[f"{self.resumed:,} result(s) are from before the run was resumed"] * bool(self.resumed),
            *[f"evidence for the goldens: {levels}"] * bool(levels),
            *self.notes,
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": not self.exit_status,
            "complete": self.counts.total() == self.total,
            "total": self.total,
            "counts": dict(+self.counts),
            "disabled": self.disabled,
            "seconds": round(self.seconds, 3),
            "notes": self.remarks(),
        }
