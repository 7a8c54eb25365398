"""PyTorch's matrix products, as our ops on arrays. Each function has the signature of the aten op that it replaces."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, F64, Array, Format, format_of
from emu.errors import InputError
from emu.host.float_mode import keeping_subnormals
from emu.isa.selection import select
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.isa.units import IEEE_CHAINS
from emu.kernels.op import scalar
from emu.kernels.registry import find_op, ops
from emu.kernels.types import type_of

_MOST_SHAPES = 1024


class _Checked(NamedTuple):
    options: dict[str, Any]
    unit: str
    evidence: str


@dataclass
class Chip:
    """What runs PyTorch's products."""

    target: Target
    settings: dict[str, Any]
    evidence: dict[str, str]
    is_gpu: bool = False  # Whether it does as PyTorch's GPU code does, where that differs from its CPU code.
    _checked: dict[Any, _Checked] = field(default_factory=dict, init=False)

    @keeping_subnormals
    def run(self, op: str, *tensors: Any, **own: Any) -> Array:
        """With those of the settings that apply to the op and to its operands' type."""
        # A model repeats a few plain products, so each shape is checked only once.
        is_plain = op == "matmul" and len(tensors) == 2 and not own
        key = tuple((x.shape, x.dtype) for x in tensors) if is_plain else None
        if checked := self._checked.get(key):
            operands = dict(zip("ab", tensors, strict=True))
            [result] = find_op(op).evaluate(TunedMachine(self.target), operands, checked.options)
        else:
            result, checked = self._check_and_run(op, tensors, own)
            if is_plain and all(x.size for x in tensors) and len(self._checked) < _MOST_SHAPES:
                self._checked[key] = checked
        self.evidence[checked.unit] = checked.evidence
        return result

    def _check_and_run(self, op: str, tensors: tuple[Any, ...], own: dict[str, Any]) -> tuple[Array, _Checked]:
        defined, form = find_op(op), format_of(tensors[0].dtype)
        settings = {key: value for key, value in self.settings.items() if key in defined.parameters and value}
        is_tf32 = form == F32 and settings.get("input_precision") == "tf32"
        has_unit = is_tf32 or form.bits < 32
        applies = {
            "input_precision": is_tf32,
            "instruction": has_unit or settings.get("instruction") in IEEE_CHAINS,
            "accumulate": has_unit and form.is_float,
            "promote_every": form.is_float and form != F64,
            "split_k": form.is_float,
        }
        options = own | {key: value for key, value in settings.items() if applies[key]}
        result: Array = getattr(ops, op)(*tensors, target=self.target, **options)
        types = {name: type_of(x) for name, x in zip(defined.slots, tensors, strict=False) if x is not None}
        parsed = defined.parse_options(options)
        product = select(self.target, *defined.requests(types, parsed)[0])
        unit = f"{product.unit.instruction}, {product.a} x {product.b} into {product.unit.accumulate}"
        return result, _Checked(parsed, unit, product.evidence)


def widened(x: Array) -> Array:
    """To the type of an epilogue."""
    form = format_of(x.dtype)
    return converted(x, F32) if form.is_float and form != F64 else x


def narrowed(y: Array, form: Format) -> Array:
    return converted(y, form) if form.is_float else y.astype(form.dtype)  # Integers wrap.


def check_same_type(*tensors: Array | None) -> Format:
    first, *others = dict.fromkeys(format_of(x.dtype) for x in tensors if x is not None)
    if others:
        raise InputError(f"its operands are {first} and {others[0]}, but PyTorch needs one type. Cast one with .to()")
    return first


def _product(chip: Chip, a: Array, b: Array, ranks: tuple[int, int]) -> Array:
    form = check_same_type(a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[: max(a.ndim - 2, 0)]:
        raise InputError(
            f"it takes {ranks[0]} and {ranks[1]} dimensions and one batch, not {type_of(a)} and {type_of(b)}"
        )
    # No GPU multiplies these integers, and every order gives the same sum.
    return widened(chip.run("matmul", a, b) if form.is_float else ops.matmul(a, b, target="ieee"))


def with_addend(total: Array, addend: Array, beta: Any, alpha: Any) -> Array:
    """alpha * total + beta * addend, with no rounding between the last product and the sum."""
    form = format_of(total.dtype)
    if not form.is_float:  # PyTorch cuts its factors to whole numbers.
        alpha, beta = int(alpha), int(beta)
    total = total if alpha == 1 else ops.mul(total, alpha)
    if beta == 0:  # Then a NaN in the addend does not count.
        return total
    try:
        addend = np.broadcast_to(converted(addend, form), total.shape)
    except ValueError:
        raise InputError(
            f"the addend, {type_of(addend)}, does not broadcast to the product, {type_of(total)}"
        ) from None
    return np.asarray(ops.add(total, addend) if beta == 1 else ops.fma(addend, scalar(beta, form), total))


def plain(ranks: tuple[int, int], chip: Chip, a: Array, b: Array, out_dtype: Any = None) -> Array:
    return narrowed(_product(chip, a, b, ranks), format_of(out_dtype or a.dtype))


def added(
    ranks: tuple[int, int],
    chip: Chip,
    addend: Array,
    a: Array,
    b: Array,
    out_dtype: Any = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> Array:
    check_same_type(a, None if out_dtype else addend)
    return narrowed(with_addend(_product(chip, a, b, ranks), addend, beta, alpha), format_of(out_dtype or a.dtype))


def addbmm(chip: Chip, addend: Array, a: Array, b: Array, **factors: Any) -> Array:
    """One chain runs through the whole batch."""
    if not a.ndim == b.ndim == 3:
        raise InputError(f"it takes batches of matrices, not {type_of(a)} and {type_of(b)}")
    rows = a.transpose(1, 0, 2).reshape(a.shape[1], len(a) * a.shape[2])
    return added((2, 2), chip, addend, rows, b.reshape(len(b) * b.shape[1], b.shape[2]), **factors)


def int_mm(chip: Chip, a: Array, b: Array) -> Array:
    if (a.ndim, b.ndim, a.itemsize, b.itemsize) != (2, 2, 1, 1) or format_of(a.dtype).is_float:
        raise InputError(f"it takes two matrices of int8, not {type_of(a)} and {type_of(b)}")
    return chip.run("matmul", a, b)
