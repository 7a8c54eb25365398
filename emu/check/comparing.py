"""Comparing two tensors, or two sets of them."""

from collections.abc import Mapping
from typing import Any

from emu.check.pair import Pair
from emu.check.report import Comparison, TensorReport, report
from emu.check.standards import Standard, find_standard
from emu.dtypes.formats import F64, Array, Format, format_of
from emu.dtypes.tensors import as_array, is_untyped
from emu.errors import InputError, located
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.types import type_of


def compare(
    actual: Any,
    expected: Any,
    standard: str = "bits",
    *,
    target: TargetLike | None = None,
    third_party: Any = None,
    **limits: Any,
) -> Comparison:
    """Compare tensors, or dicts of them. The result has `.passed`, and prints as a report.

    `bits` tells +0 from -0. `ulp` takes `max_ulp`, and `allclose` takes `rtol` and `atol`. All NaNs are equal, unless
    the target defines their bits. `cross_check` needs another implementation's results as `third_party`.
    """
    chosen = find_standard(standard, limits)
    chip = None if target is None else find_target(target)
    chosen.check_third_party(third_party)
    with located("third party"):
        thirds = [] if third_party is None else [third for third, _ in _matched(third_party, expected).values()]
    reports = []
    for name, (first, second) in _matched(actual, expected).items():
        first, second = as_arrays(name, first, second)
        third = as_arrays(name, thirds.pop(0), first)[0] if thirds else None
        reports.append(judge(name, Pair(first, second, defines_nan(chip, format_of(second.dtype)), third), chosen))
    return Comparison(str(chosen), tuple(reports), context={"target": chip.name} if chip else {})


def assert_matches(
    actual: Any,
    expected: Any,
    standard: str = "bits",
    *,
    target: TargetLike | None = None,
    msg: str | None = None,
    **limits: Any,
) -> None:
    """As `compare`, but a failure raises AssertionError with the report, after `msg`."""
    __tracebackhide__ = True
    found = compare(actual, expected, standard, target=target, **limits)
    if not found.passed:
        raise AssertionError(f"{msg}\n{found}" if msg else str(found))


def defines_nan(target: Target | None, form: Format) -> bool:
    return target is not None and target.defines_nan and form != F64


def as_arrays(name: str, actual: Any, expected: Any) -> tuple[Array, Array]:
    """Untyped bytes take the type of the other side."""

    def take(side: str, tensor: Any, other: Array | None) -> Array:
        with located(f"{side} {name}".strip()):
            return as_array(tensor, untyped_as=None if other is None else format_of(other.dtype), any_device=True)

    if is_untyped(expected):
        actual = take("actual", actual, None)
        return actual, take("expected", expected, actual)
    expected = take("expected", expected, None)
    return take("actual", actual, expected), expected


def judge(name: str, pair: Pair, standard: Standard) -> TensorReport:
    check_comparable(name, pair, standard)
    return report(name, pair, standard.judge(pair))


def check_comparable(name: str, pair: Pair, standard: Standard) -> None:
    forms = [format_of(x.dtype) for x in (pair.actual, pair.expected)]
    sides = f"actual is {type_of(pair.actual)}, but expected is {type_of(pair.expected)}"
    if name:
        sides = f"{name}: {sides}"
    if pair.actual.shape != pair.expected.shape:
        raise InputError(f"{sides}. The shapes must be the same")
    if forms[0] != forms[1]:
        if not all(form.is_float for form in forms):
            raise InputError(f"{sides}. If one holds raw bits, give its type with .view() or FILE:DTYPE")
        if not standard.allows_other_type:
            raise InputError(f"{sides}. Bits compare within one type: cast one, or use the standard ulp or allclose")


def _matched(actual: Any, expected: Any) -> dict[str, tuple[Any, Any]]:
    if not isinstance(actual, Mapping) and not isinstance(expected, Mapping):
        return {"": (actual, expected)}
    if not isinstance(actual, Mapping) or not isinstance(expected, Mapping):
        named = actual if isinstance(actual, Mapping) else expected
        if len(named) != 1:
            raise InputError(f"one side is a single tensor, but the other has {len(named)}: {list(named)}")
        actual, expected = (side if side is named else dict.fromkeys(named, side) for side in (actual, expected))
    if actual.keys() != expected.keys():
        raise InputError(f"actual has the tensors {list(actual)}, but expected has {list(expected)}")
    if not expected:
        raise InputError("there are no tensors to compare")
    return {str(name): (actual[name], expected[name]) for name in expected}
