"""The table of operators, and what their functions share.

A function takes a `Call` and the node's inputs. It returns the outputs, or None to have ONNX's function body expanded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.formats import Array, Format
from emu.errors import UnsupportedError
from emu.kernels.building import Builder
from emu.kernels.registry import ops

Handler = Callable[..., Any]

OPERATORS: dict[str, Handler] = {}
RUNTIME_OPERATORS: dict[str, Handler] = {}  # ONNX Runtime's own, each with its domain.


class NeedsLengthsError(Exception):
    """The graph cannot be built while a dimension is only a name."""


class Call(NamedTuple):
    builder: Builder
    attributes: dict[str, Any]
    opset: int
    output_count: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def with_defaults(self, **defaults: Any) -> "Call":
        return self._replace(attributes=defaults | self.attributes)

    def value(self, x: Any) -> Array:
        return self.builder.value(x)

    def integers(self, x: Any, attribute: str = "") -> Any:
        """A list from an input, or else from the attribute that older opsets have in its place, or None."""
        return self.get(attribute) if x is None else self.value(x).reshape(-1).tolist()

    def constant(self, values: Any, dtype: Any = np.int64) -> Any:
        return self.builder.constant(np.asarray(values, dtype))


def operator(*names: str) -> Callable[[Handler], Handler]:
    def enrol(handler: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(names, handler))
        return handler

    return enrol


def microsoft(*names: str) -> Callable[[Handler], Handler]:
    """For ONNX Runtime's domain. No schema gives these their attributes' defaults, so each function does."""

    def enrol(handler: Handler) -> Handler:
        RUNTIME_OPERATORS.update({f"com.microsoft.{name}": handler for name in names})
        return handler

    return enrol


def refuse(**features: Any) -> None:
    """Refuses a node that has any of these inputs, or has one of these attributes set."""
    for name, given in features.items():
        if given is not None and not (isinstance(given, int | float) and given == 0):
            raise UnsupportedError(f"its {name} is not imported")


def lengths(x: Any, axes: slice = slice(None)) -> list[int]:
    if not all(isinstance(length, int) for length in x.shape[axes]):
        raise NeedsLengthsError
    return list(x.shape[axes])


def as_type(x: Any, form: Format) -> Any:
    """Floats round to nearest, and integers wrap, as in ONNX."""
    if x.format == form:
        return x
    if form.kind != "int" or x.format.kind == "bool":
        return ops.cast(x, form)
    if x.format.kind == "int":
        return ops.wrap(x, form)
    whole = ops.cast(x, form if form.bits >= 32 else "int64", rounding="toward_zero")
    if (
        form.bits < 8
    ):  # Beyond the range is undefined. ONNX's tests expect zero there, and runtimes wrap the wider types.
        whole = ops.where(ops.clip(whole, form.least, form.largest) == whole, whole, 0)
    return as_type(whole, form)


def along_channels(vector: Any, rank: int) -> Any:
    """So that it broadcasts along axis 1."""
    return ops.reshape(vector, [-1] + [1] * (rank - 2))
