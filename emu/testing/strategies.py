"""Hypothesis strategies.

Drawing every element is slow, so a tensor is a seeded background, of which a drawn part is kept, and a few drawn edge
values. That shrinks to zeros with one or two values among them.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from emu.backends.model import EmuBackend
from emu.check.edge_products import stored
from emu.dtypes.formats import Array, Format, format_of, precision_of
from emu.errors import InputError
from emu.isa.catalog import targets
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import products_of
from emu.kernels.files import InputEntry
from emu.kernels.graph import Kernel, check_kernel, kernel_of_op
from emu.kernels.types import TensorType
from emu.testing.generator import Generator
from emu.testing.op_templates import template_kernel

Inputs = dict[str, Array]

_MOST_PLANTED = 4


def tensors(
    dtype: Any,
    shape: int | Sequence[int | str] | st.SearchStrategy[Any] = ("N",),
    *,
    toward: Any = None,
    without: Collection[str] = (),
) -> st.SearchStrategy[Array]:
    """Tensors full of a type's edges. A name in `shape` is a length that varies.

    `toward` is a type that they will be cast to, whose ties and thresholds they then hold too. `without` may list nan,
    infinity, subnormal and negative_zero.
    """
    if isinstance(shape, st.SearchStrategy):
        return shape.flatmap(lambda drawn: tensors(dtype, drawn, toward=toward, without=without))
    wanted = InputEntry.parse({"dtype": dtype, "shape": [shape] if isinstance(shape, int) else shape}).type
    options = {} if toward is None else {"dtype": precision_of(toward)}
    kernel = kernel_of_op("cast" if options else "identity", {"x": wanted}, options)
    return _drawn(_generator(kernel, None, without), False).map(lambda found: found["x"])


def inputs(
    kernel: Kernel, *, target: TargetLike | None = None, without: Collection[str] = ()
) -> st.SearchStrategy[Inputs]:
    """Dicts of inputs that the kernel takes, aimed at the edges of its ops and of the target's units."""
    may_refuse = any(
        not found.dtype.is_float or found.dtype.nan_code is None for found in check_kernel(kernel).types.values()
    )
    return _drawn(_generator(kernel, target, without), may_refuse)


def cases(
    op: Any, operands: Any = None, /, *, target: TargetLike | None = None, without: Collection[str] = (), **options: Any
) -> st.SearchStrategy[tuple[Kernel, Inputs]]:
    """A kernel of one op, with inputs for it. `operands` is their type, and other keywords are the op's options."""
    kernel = template_kernel(getattr(op, "__name__", op), None if operands is None else format_of(operands), options)
    return inputs(kernel, target=target, without=without).map(lambda found: (kernel, found))


def _generator(kernel: Kernel, target: TargetLike | None, without: Collection[str]) -> Generator:
    chip = None if target is None else find_target(target)
    if chip:
        products_of(kernel, chip)
    generator = Generator(kernel, chip, {}, {}, {}, [without] if isinstance(without, str) else without)
    generator.example(np.random.default_rng(0))  # Compiling would otherwise count against hypothesis's health checks.
    return generator


@st.composite
def _drawn(draw: st.DrawFn, generator: Generator, may_refuse: bool) -> Inputs:
    lengths = {name: draw(st.sampled_from(generator.choices(name))) for name in generator.free}
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    if (found := generator.types(lengths)) is None:
        found = generator.types(lengths := generator.random_lengths(rng))
    assert found
    example = generator.example(rng, lengths)
    for name, x in example.items():
        _redraw(draw, generator, x.reshape(-1), found[0][name], found[1].get(name))
    example = {name: generator.allowed(x) for name, x in example.items()}
    for dimension, length in lengths.items():
        part = _part(draw, length, 1)
        shorter = generator.types(cut := lengths | {dimension: part.stop - part.start})
        if shorter and shorter[1] == found[1]:  # The kernel takes that length, and its indices stay in range.
            lengths = cut
            for name, declared in generator.kernel.inputs.items():
                kept = tuple(part if own == dimension else slice(None) for own in declared.shape)
                example[name] = np.array(example[name][kept])
    if may_refuse and not _is_accepted(generator, example):
        reject()
    return example


def _part(draw: st.DrawFn, length: int, least: int) -> slice:
    """Mostly the whole. It shrinks from its end and then from its start, so the element that fails stays in it."""
    stop, count = (min(draw(st.integers(least, 8 * length)), length) for _ in range(2))
    return slice(max(stop - count, 0), stop)


def _redraw(
    draw: st.DrawFn, generator: Generator, flat: Array, wanted: TensorType, span: tuple[float, float] | None
) -> None:
    if not (size := flat.size):
        return
    classes = list(generator.classes(wanted.dtype, span).values())
    part = _part(draw, size, 0)
    flat[: part.start] = flat[part.stop :] = _plainest(wanted.dtype, span, classes)
    for _ in range(draw(st.integers(0, _MOST_PLANTED))):
        values = classes[draw(st.integers(0, len(classes) - 1))]
        flat[draw(st.integers(0, size - 1))] = values[draw(st.integers(0, len(values) - 1))]


def _plainest(form: Format, span: tuple[float, float] | None, classes: list[Array]) -> Any:
    low, high = span or (-math.inf, math.inf)
    return stored(np.zeros(()), form) if low <= 0 <= high and form.has_zero else classes[0][0]


def _is_accepted(generator: Generator, example: Inputs) -> bool:
    """A type with no NaN refuses one, and an index must lie in its table."""
    kernel = generator.kernel.specialised(example)
    try:
        if generator.target or not any(node.op.products for node in kernel.nodes):
            EmuBackend().run(kernel, example, generator.target or targets()["ieee"])
    except InputError:
        return False
    return True
