"""Building a compiled callback out of `Lanes`: its arguments, memory, variables and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from emu.host.compiler import compile_callback, cpu_features
from emu.host.intrinsics import intrinsic
from emu.host.lanes import Lanes, constant, scalar_type

Index = Lanes | int  # One lane of i64.


def float_lanes() -> int:
    """How many float32 fit in one of the CPU's vector registers. It affects speed only."""
    return 16 if "avx512bw" in cpu_features() else 8 if "avx2" in cpu_features() else 4


@dataclass(frozen=True)
class Pointer:
    builder: Any
    value: Any
    type: str

    def __add__(self, index: Index) -> Pointer:
        offset = index.first() if isinstance(index, Lanes) else ir.IntType(64)(index)
        return Pointer(self.builder, self.builder.gep(self.value, [offset]), self.type)

    def view(self, element: str) -> Pointer:
        return Pointer(self.builder, self.builder.bitcast(self.value, scalar_type(element).as_pointer()), element)

    def load(self, count: int = 1) -> Lanes:
        return Lanes(self.builder, self.builder.load(self._as_vector(count), align=1), self.type)

    def store(self, lanes: Lanes) -> None:
        self.builder.store(lanes.view(self.type).value, self._as_vector(lanes.count), align=1)

    def _as_vector(self, count: int) -> Any:
        return self.builder.bitcast(self.value, ir.VectorType(scalar_type(self.type), count).as_pointer())


class Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, initial: Lanes) -> None:
        self._like = initial
        self._slot = cgutils.alloca_once(initial.builder, initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._like.builder, self._like.builder.load(self._slot), self._like.type)

    def set(self, lanes: Lanes) -> None:
        self._like.builder.store(self._like.like(lanes).value, self._slot)


class Routine:
    def __init__(self, builder: Any, arguments: Any) -> None:
        self._builder = builder
        self._arguments = Pointer(builder, arguments, "i64")

    def integer(self, position: int) -> Lanes:
        return (self._arguments + position).load()

    def pointer(self, position: int, element: str) -> Pointer:
        return self.at(self.integer(position)).view(element)

    def at(self, address: Lanes) -> Pointer:
        return Pointer(self._builder, self._builder.inttoptr(address.first(), scalar_type("u8").as_pointer()), "u8")

    def constant(self, number: float, name: str, count: int = 1) -> Lanes:
        return constant(self._builder, number, name, count)

    def ramp(self, count: int) -> Lanes:
        """0, 1, 2 and so on, as i64."""
        return Lanes(self._builder, ir.Constant(ir.VectorType(ir.IntType(64), count), list(range(count))), "i64")

    @contextmanager
    def loop(self, stop: Index, step: int = 1, start: Index = 0) -> Iterator[Lanes]:
        one = self.constant(1, "i64")
        bounds = (one.like(bound).first() for bound in (start, stop, step))
        with cgutils.for_range_slice(self._builder, *bounds) as (index, _):
            yield Lanes(self._builder, self._builder.insert_element(one.value, index, ir.IntType(32)(0)), "i64")

    @contextmanager
    def when(self, condition: Lanes) -> Iterator[None]:
        with self._builder.if_then(condition.first()):
            yield


def compile_routine(build: Callable[..., Lanes | None], *settings: Any) -> int:
    """The address of the callback that `build(routine, *settings)` emits. It returns build's result, or 0.

    The cache tells routines apart by `build`'s name and the repr of `settings`, so they must hold all that varies.
    """

    @intrinsic
    def body(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = build(Routine(builder, values[0]), *settings)
            return ir.IntType(64)(0) if result is None else result.to("i64").first()

        return types.int64(arguments), emit

    def routine(arguments: Any) -> Any:
        return body(arguments)

    names = [f"{item.__module__}.{item.__qualname__}" if callable(item) else repr(item) for item in (build, *settings)]
    return compile_callback(routine, repr(names))
