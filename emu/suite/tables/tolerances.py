"""Which standard holds for each output of a case."""

from collections.abc import Mapping
from typing import Any

from emu.check.standards import find_standard
from emu.suite.tables.cases import Case
from emu.suite.tables.plans import Plan

_TAKE_TOLERANCES = ("close", "allclose", "cosine", "requant", "quant")


def chosen_standards(
    plan: Plan, case: Case, given: str | None, by_type: Mapping[str | None, str]
) -> dict[str, str | None]:
    """For each output: the command line's, else the row's, the plugin's, or `close` if the row has tolerances."""
    chosen: dict[str, str | None] = {}
    for position, (name, output) in enumerate(plan.outputs.items()):
        rtol, ptol = _for_output(case.values.get("precision_tolerances"), position) or (None, None)
        atol = _for_output(case.values.get("absolute_precision"), position)
        spec = given or case.values.get("standard") or by_type.get(output.dtype.name) or by_type.get(None)
        if spec := spec or ("close" if rtol is not None or ptol is not None or atol not in (None, 1e-8) else None):
            standard = find_standard(spec, {})
            offered = {"rtol": rtol, "ptol": ptol, "atol": atol} if standard.name in _TAKE_TOLERANCES else {}
            open_limits = type(standard).model_fields.keys() - standard.model_fields_set
            limits = {key: value for key, value in offered.items() if key in open_limits and value is not None}
            spec = str(find_standard(spec, limits))
        chosen[name] = spec
    return chosen


def _for_output(entries: Any, position: int) -> Any:
    flat = [item for entry in entries or () for item in (entry if isinstance(entry, list) else [entry])]
    return flat[min(position, len(flat) - 1)] if flat else None
