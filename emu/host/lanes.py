"""SIMD values: Python operators on a `Lanes` emit portable LLVM vector instructions."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

from emu.host.cpu import cpu_features
from emu.host.values import Value

_INT32 = ir.IntType(32)
# By the number of i16 lanes: the extension that has x86's `pmaddwd`, and LLVM's name for it.
_DOTS_OF_PAIRS = {
    16: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    32: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


@functools.cache
def scalar_type(name: str) -> Any:
    if name == "bool":
        return ir.IntType(1)
    return {"f32": ir.FloatType(), "f64": ir.DoubleType()}.get(name) or ir.IntType(int(name[1:]))


def constant(builder: Any, number: float, name: str, count: int) -> Lanes:
    element = ir.Constant(scalar_type(name), float(number) if name[0] == "f" else int(number))
    vector = ir.FormattedConstant(element.type, f"splat ({element})")
    vector.type = ir.VectorType(element.type, count)  # Given this type at once, llvmlite would write out every lane.
    return Lanes(builder, vector, name)


@functools.lru_cache(maxsize=1024)
def _index_vector(indices: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(indices)), indices)


def joined(parts: Sequence[Lanes]) -> Lanes:
    """The lanes of equally long values, one after another. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.count), second)


def of_scalar(builder: Any, value: Any, name: str) -> Lanes:
    """An LLVM scalar as one lane."""
    return Lanes(builder, builder.insert_element(constant(builder, 0, name, 1).value, value, _INT32(0)), name)


def call_intrinsic(builder: Any, name: str, result_type: Any, arguments: list[Any]) -> Any:
    """Call one of LLVM's own functions, and declare it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result_type, [x.type for x in arguments]), name)
    return builder.call(function, arguments)


class Lanes(Value):
    """Beyond a `Value`'s operators, it has those that move data between lanes."""

    def __init__(self, builder: Any, value: Any, type: str) -> None:
        self.builder, self.value, self.type = builder, value, type

    @property
    def count(self) -> int:
        return int(self.value.type.count)

    def constant(self, number: float) -> Lanes:
        return constant(self.builder, number, self.type, self.count)

    def __add__(self, other: Operand) -> Lanes:
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Lanes:
        return self._binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self._binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Lanes:
        """Of unsigned integers, or toward zero of signed ones. A division by 0, or one that overflows, crashes."""
        return self._binary("sdiv" if self.type[0] == "i" else "udiv", other)

    def __and__(self, other: Operand) -> Lanes:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Lanes:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Lanes:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Lanes:
        return self._binary("ashr" if self.type[0] == "i" else "lshr", other)

    def __neg__(self) -> Lanes:
        return self._new(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Lanes:
        if self.is_float:
            return self._intrinsic("fabs")
        return self._intrinsic("abs", poison_flag=True) if self.type[0] == "i" else self

    def __lt__(self, other: Operand) -> Lanes:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Lanes:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Lanes:
        return self._compare("==", other)

    def choose(self, if_true: Lanes, if_false: Lanes) -> Lanes:
        return if_true._new(self.builder.select(self.value, if_true.value, if_false.value))

    def fma(self, factor: Operand, addend: Operand) -> Lanes:
        return self._intrinsic("fma", factor, addend)

    def multiply_add(self, factor: Operand, addend: Operand) -> Lanes:
        """Fused only where the CPU can. For products that are exact, on which that makes no difference."""
        return self._intrinsic("fmuladd", factor, addend)

    def dots_of_pairs(self, other: Lanes) -> Lanes:
        """Of i16 lanes: the products of each two neighbours, added as one i32."""
        extension, name = _DOTS_OF_PAIRS.get(self.count, ("", ""))
        if extension in cpu_features():
            result = ir.VectorType(_INT32, self.count // 2)
            return Lanes(self.builder, call_intrinsic(self.builder, name, result, [self.value, other.value]), "i32")
        products = self.to("i32") * other.to("i32")
        return products.shuffle(range(0, self.count, 2)) + products.shuffle(range(1, self.count, 2))

    def sqrt(self) -> Lanes:
        return self._intrinsic("sqrt")

    def floor(self) -> Lanes:
        return self._intrinsic("floor")

    def trunc(self) -> Lanes:
        return self._intrinsic("trunc")

    def leading_zeros(self) -> Lanes:
        return self._intrinsic("ctlz", poison_flag=True)

    def trailing_zeros(self) -> Lanes:
        return self._intrinsic("cttz", poison_flag=True)

    def bit_count(self) -> Lanes:
        return self._intrinsic("ctpop")

    def reversed_bits(self) -> Lanes:
        return self._intrinsic("bitreverse")

    def look_up(self, table: tuple[int, ...]) -> Lanes:
        module, element = self.builder.module, scalar_type(self.type)
        name = "table_" + hashlib.sha256(repr((self.width, table)).encode()).hexdigest()[:16]
        if name not in module.globals:
            stored = ir.GlobalVariable(module, ir.ArrayType(element, len(table)), name)
            stored.initializer = ir.Constant(stored.value_type, table)
            stored.linkage, stored.global_constant = "private", True
        first = self.builder.ptrtoint(module.globals[name], ir.IntType(64))
        # A lane that is going to be discarded may hold any index, and must not read outside the table.
        index = self.frozen().view(f"u{self.width}").to("u64").at_most(len(table) - 1)
        addresses = of_scalar(self.builder, first, "u64").splat(self.count) + index * (self.width // 8)
        return addresses.gather(self.type)

    def gather(self, name: str, mask: Lanes | None = None) -> Lanes:
        """The element at each of these addresses. Outside the mask nothing is read, and the result is 0."""
        zeros = constant(self.builder, 0, name, self.count)
        wanted = constant(self.builder, 1, "bool", self.count) if mask is None else mask
        pointers = self.builder.inttoptr(self.value, ir.VectorType(ir.PointerType(), self.count))
        function = f"llvm.masked.gather.{zeros._suffix()}.v{self.count}p0"
        arguments = [pointers, wanted.value, zeros.value]
        return zeros._new(call_intrinsic(self.builder, function, zeros.value.type, arguments))

    def frozen(self) -> Lanes:
        """With some fixed number in each undefined lane, so that LLVM can draw no conclusion from it."""
        instruction = ir.Instruction(self.builder.block, self.value.type, "freeze", [self.value])
        self.builder._insert(instruction)  # llvmlite has no method for it.
        return self._new(instruction)

    def to(self, name: str) -> Lanes:
        vector = ir.VectorType(scalar_type(name), self.count)
        if vector == self.value.type:
            return Lanes(self.builder, self.value, name)
        result = Lanes(self.builder, None, name)
        if self.is_float and result.is_float:
            operation = "fpext" if result.width > self.width else "fptrunc"
        elif self.is_float:
            operation = "fptosi" if name[0] == "i" else "fptoui"
        elif result.is_float:
            operation = "sitofp" if self.type[0] == "i" else "uitofp"
        else:
            operation = "trunc" if result.width < self.width else "sext" if self.type[0] == "i" else "zext"
        return result._new(getattr(self.builder, operation)(self.value, vector))

    def view(self, name: str) -> Lanes:
        """The same bits as another type. A narrower type gives more lanes."""
        vector = ir.VectorType(scalar_type(name), self.count * self.width // (1 if name == "bool" else int(name[1:])))
        return Lanes(self.builder, self.builder.bitcast(self.value, vector), name)

    def shuffle(self, indices: Iterable[int], other: Lanes | None = None) -> Lanes:
        """The lanes at these indices. Those of `other` are numbered after this one's."""
        mask = _index_vector(tuple(indices))
        return self._new(self.builder.shuffle_vector(self.value, (self if other is None else other).value, mask))

    def reduced(self, operation: str) -> Lanes:
        """One lane: all of these integers, combined by LLVM's add, and, or, xor, smin, smax, umin or umax."""
        function = f"llvm.vector.reduce.{operation}.{self._suffix()}"
        result = call_intrinsic(self.builder, function, self.value.type.element, [self.value])
        return of_scalar(self.builder, result, self.type)

    def splat(self, count: int) -> Lanes:
        """The first lane, `count` times."""
        return self.shuffle([0] * count)

    def with_lane(self, lane: int, other: Lanes) -> Lanes:
        """With the first lane of `other` in that place."""
        return self._new(self.builder.insert_element(self.value, self.like(other).first(), _INT32(lane)))

    def any(self) -> Lanes:
        """One lane that says whether any lane of this mask is set."""
        packed = self.builder.bitcast(self.value, ir.VectorType(ir.IntType(self.count), 1))
        return ~Lanes(self.builder, packed, f"u{self.count}").equals(0)

    def first(self) -> Any:
        """The first lane as an LLVM scalar."""
        return self.builder.extract_element(self.value, _INT32(0))

    def _new(self, value: Any) -> Lanes:
        return Lanes(self.builder, value, self.type)

    def _binary(self, operation: str, other: Operand) -> Lanes:
        return self._new(getattr(self.builder, operation)(self.value, self.like(other).value))

    def _compare(self, operator: str, other: Operand) -> Lanes:
        method = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.type[0], "icmp_unsigned")
        return Lanes(self.builder, getattr(self.builder, method)(operator, self.value, self.like(other).value), "bool")

    def _intrinsic(self, name: str, *others: Operand, poison_flag: bool = False) -> Lanes:
        arguments = [self.value, *(self.like(other).value for other in others)]
        if poison_flag:
            arguments.append(ir.IntType(1)(0))  # Ask for a defined result on every input.
        return self._new(call_intrinsic(self.builder, f"llvm.{name}.{self._suffix()}", self.value.type, arguments))

    def _suffix(self) -> str:
        """How this type is spelt in the name of an intrinsic."""
        return f"v{self.count}{'f' if self.is_float else 'i'}{self.width}"


Operand = Lanes | float
