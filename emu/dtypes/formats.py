"""The number formats, one record each, and the names that they go by."""

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
import pydantic

from emu.errors import InputError, brief, unknown
from emu.host.records import Record

Array = np.ndarray[Any, Any]
Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic"]


class CastMode(NamedTuple):
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    flush_subnormals: bool = False
    seed: int = 0


NEAREST, SATURATING = CastMode(), CastMode(saturate=True)


class Format(Record):
    """A number format. A row in this file is all that a new one needs."""

    name: str
    numpy_name: str  # Also ml_dtypes' and PyTorch's name. ONNX knows a type by its numpy dtype.
    kind: Literal["float", "int", "bool"]
    bits: int
    signed: bool = True
    fraction_bits: int = 0
    bias: int = 0
    # Which codes are not finite. ieee: the top exponent. all_ones: one NaN per sign. negative_zero: its code is NaN.
    specials: Literal["ieee", "all_ones", "negative_zero", "none"] = "none"
    has_zero: bool = True  # Without it, exponent field 0 is an ordinary power of two.
    padding_bits: int = 0  # Unused low bits of the stored word.

    # What others call it. With None, a backend declines the format.
    safetensors: str | None = None  # With None, our files hold its codes as bytes, and name it in their metadata.
    onednn: int | None = None  # A dnnl_data_type_t.
    triton: str | None = None  # As `tl.dtype` takes it, for a type that `tl.dot` takes or gives.
    kit: str | None = None  # In the file names of the operator test kit, where that is not `numpy_name`.

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and other.name == self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return precision_of, (self.name,)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.numpy_name, self.numpy_name))

    @cached_property
    def code_dtype(self) -> np.dtype[Any]:
        """The unsigned type that holds the raw bits."""
        return np.dtype(f"u{self.dtype.itemsize}")

    @cached_property
    def code_type(self) -> str:
        return f"u{self.dtype.itemsize * 8}"

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def native(self) -> str:
        """The narrowest type of a CPU's own arithmetic that holds every value: f32, f64, bool, i8, u8 and so on."""
        if self.kind == "int":
            return f"{self.name[0]}{self.dtype.itemsize * 8}"
        return "bool" if self.kind == "bool" else "f64" if self.bits > 32 else "f32"

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1) if self.signed else 0

    @property
    def magnitude_mask(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def lowest_exponent(self) -> int:
        """The exponent of the least normal number, which subnormals share."""
        return self.has_zero - self.bias

    @property
    def highest_exponent(self) -> int:
        return (self.max_code >> self.fraction_bits) - self.bias

    @cached_property
    def max_code(self) -> int:
        """The code of the greatest finite number."""
        reserved = {"ieee": 1 << self.fraction_bits, "all_ones": 1}.get(self.specials, 0)
        return self.magnitude_mask - reserved

    @property
    def infinity_code(self) -> int | None:
        return self.max_code + 1 if self.specials == "ieee" else None

    @cached_property
    def nan_code(self) -> int | None:
        """The NaN that arithmetic returns: every bit but the sign set, or the format's only one."""
        return {"none": None, "negative_zero": self.sign_bit}.get(self.specials, self.magnitude_mask)

    @property
    def has_negative_zero(self) -> bool:
        return self.is_float and self.signed and self.specials != "negative_zero"

    @cached_property
    def largest(self) -> float:
        if not self.is_float:
            return self.magnitude_mask
        significand = self.max_code % (1 << self.fraction_bits) + (1 << self.fraction_bits)
        return float(significand * 2.0 ** (self.highest_exponent - self.fraction_bits))

    @property
    def unit_roundoff(self) -> float:
        """The most that rounding to nearest changes a normal number, relative to its binade."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def top_half_step(self) -> float:
        """Half the gap between the two greatest numbers. What lies further beyond the greatest is clipped."""
        return self.unit_roundoff * 2.0**self.highest_exponent if self.is_float else 0.5

    @property
    def least(self) -> float:
        if not self.is_float:
            return -self.sign_bit
        return -self.largest if self.signed else float(2.0**self.lowest_exponent)

    def codes(self, array: Array) -> Array:
        """The raw bits of an array of this format. Any bool but 0 is 1, and a narrow integer's sign is not extended."""
        codes = array.view(self.code_dtype)
        if self.kind == "bool":
            return np.asarray(codes != 0).view(np.uint8)
        return np.asarray(codes & ((1 << self.bits) - 1)) if self.bits < 8 else codes

    def is_invalid(self, array: Array) -> Array:
        """For a format of under 8 bits: which bytes hold none of its codes. A negative integer may fill its byte."""
        stored = array.view(np.uint8)
        is_too_large = stored >= (256 if self.kind == "bool" else 1 << self.bits)
        if self.kind == "int" and self.signed:
            return np.asarray(is_too_large & (stored < 256 - self.sign_bit))
        return np.asarray(is_too_large)

    def ordinals(self, array: Array) -> Array:
        """uint64 in the order of the values, one apart for neighbours. The zeros are one value."""
        codes, middle = self.codes(array).astype(np.uint64), np.uint64(self.sign_bit)
        if not self.is_float:
            return np.asarray(codes ^ middle)
        magnitudes = codes & np.uint64(self.magnitude_mask)
        return np.where(codes & middle, middle - magnitudes, middle + magnitudes)

    def is_nan(self, array: Array) -> Array:
        codes = self.codes(array)
        if self.specials == "negative_zero":
            return np.asarray(codes == self.sign_bit)
        return np.asarray((codes & self.magnitude_mask) > (self.infinity_code or self.max_code))


def _float(name: str, numpy_name: str, exponent_bits: int, fraction_bits: int, specials: str, **other: Any) -> Format:
    fields = {"bias": (1 << (exponent_bits - 1)) - 1, "bits": 1 + exponent_bits + fraction_bits, **other}
    return Format.parse(
        {"name": name, "numpy_name": numpy_name, "kind": "float", "fraction_bits": fraction_bits, "specials": specials}
        | fields
    )


def _integer(name: str, **other: Any) -> Format:
    bits, signed = int(name.removeprefix("u").removeprefix("int")), name.startswith("int")
    stored_as = f"{name[0].upper()}{bits}" if bits >= 8 else None
    return Format(name=name, numpy_name=name, kind="int", bits=bits, signed=signed, safetensors=stored_as, **other)


# A float's columns: its name, numpy's or ml_dtypes' name, exponent bits, fraction bits, and what is not finite.
_ALL = (
    _float("f64", "float64", 11, 52, "ieee", safetensors="F64", onednn=7),
    _float("f32", "float32", 8, 23, "ieee", safetensors="F32", onednn=3, triton="fp32"),
    _float("f16", "float16", 5, 10, "ieee", safetensors="F16", onednn=1, triton="fp16"),
    _float("bf16", "bfloat16", 8, 7, "ieee", safetensors="BF16", onednn=2, triton="bf16"),
    _float("e4m3", "float8_e4m3fn", 4, 3, "all_ones", safetensors="F8_E4M3", onednn=10, triton="fp8e4nv"),
    _float("e5m2", "float8_e5m2", 5, 2, "ieee", safetensors="F8_E5M2", onednn=9, triton="fp8e5"),
    _float("e4m3fnuz", "float8_e4m3fnuz", 4, 3, "negative_zero", bias=8, safetensors="F8_E4M3FNUZ", triton="fp8e4b8"),
    _float("e5m2fnuz", "float8_e5m2fnuz", 5, 2, "negative_zero", bias=16, safetensors="F8_E5M2FNUZ", triton="fp8e5b16"),
    _float("e3m2", "float6_e3m2fn", 3, 2, "none", safetensors="F6_E3M2"),
    _float("e2m3", "float6_e2m3fn", 2, 3, "none", safetensors="F6_E2M3"),
    _float("e2m1", "float4_e2m1fn", 2, 1, "none", safetensors="F4", onednn=14, kit="float4_e2m1"),
    _float(
        "e8m0", "float8_e8m0fnu", 8, 0, "all_ones", bits=8, signed=False, has_zero=False,
        safetensors="F8_E8M0", onednn=13, kit="float8_e8m0",
    ),
    _integer("int2"),
    _integer("uint2"),
    _integer("int4", onednn=11),
    _integer("uint4", onednn=12),
    _integer("int8", onednn=5, triton="int8"),
    _integer("uint8", onednn=6),
    _integer("int16"),
    _integer("uint16"),
    _integer("int32", onednn=4, triton="int32"),
    _integer("uint32"),
    _integer("int64"),
    _integer("uint64"),
    Format(name="bool", numpy_name="bool", kind="bool", bits=1, signed=False, safetensors="BOOL"),
)  # fmt: skip
FORMATS = {entry.name: entry for entry in _ALL}
# No tensor has this type: it is a precision that float32 words are rounded to, or read at.
TF32 = _float("tf32", "float32", 8, 10, "ieee", padding_bits=13, triton="fp32")

F64, F32, F16, BF16, BOOL = (FORMATS[name] for name in ("f64", "f32", "f16", "bf16", "bool"))
E4M3, E2M1, E8M0 = (FORMATS[name] for name in ("e4m3", "e2m1", "e8m0"))
UINT8, INT32, INT64 = (FORMATS[name] for name in ("uint8", "int32", "int64"))

PACKED_FP4 = "float4_e2m1fn_x2"  # PyTorch's type for two e2m1 in a byte, the low nibble first.

_BY_DTYPE = {entry.dtype: entry for entry in FORMATS.values()}


def _spellings() -> dict[str, Format]:
    common = {"double": F64, "float": F32, "single": F32, "half": F16, "boolean": BOOL, "xf32": TF32, "tf32": TF32}
    names = FORMATS | common | {"fp4": FORMATS["e2m1"], "f4": FORMATS["e2m1"], "ue8m0": FORMATS["e8m0"]}
    for entry in FORMATS.values():
        names[entry.numpy_name] = entry
        if entry.kind == "int":
            names |= {f"{letter}{entry.bits}": entry for letter in ("is" if entry.signed else "u")}
        elif entry.name[0] == "f":
            names[f"fp{entry.bits}"] = entry
        elif entry.name[0] == "e":
            # As e4m3, fp8e4m3 or float8_e4m3fn.
            prefixes = ("", *(f"{word}{entry.bits}{gap}" for word in ("f", "fp", "float") for gap in ("", "_")))
            tails = entry.name, entry.numpy_name.partition("_")[2]
            names |= {prefix + tail: entry for prefix in prefixes for tail in tails}
    names[PACKED_FP4] = E2M1
    del names["float8_e4m3"]  # In ml_dtypes that is another format, with infinities.
    return names


_BY_NAME = _spellings()


def precision_of(spec: object) -> Format:
    """The format that a name, a dtype or a scalar type stands for. It may be tf32."""
    if isinstance(spec, Format):
        return spec
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = str(spec).strip().lower().removeprefix("torch.")
        if name in _BY_NAME:
            return _BY_NAME[name]
        if name in ("fp8", "f8", "float8", "float8_e4m3"):
            raise InputError(f"the type {name!r} could mean several formats. Say e4m3, e5m2, e4m3fnuz or e5m2fnuz")
        raise unknown("type", str(spec), [*FORMATS, "tf32", *(entry.numpy_name for entry in FORMATS.values())])
    if not isinstance(spec, np.dtype) and not (isinstance(spec, type) and issubclass(spec, np.generic | float | int)):
        raise InputError(f"expected a type such as 'bf16', got {brief(spec)}")
    try:
        return _BY_DTYPE[np.dtype(spec).newbyteorder("=")]
    except (KeyError, TypeError):
        raise InputError(f"the type {spec} is not supported. The types are {', '.join(FORMATS)}") from None


def format_of(spec: object) -> Format:
    """As `precision_of`, for the type of a tensor."""
    if isinstance(spec, np.dtype) and (known := _BY_DTYPE.get(spec)):
        return known
    form = precision_of(spec)
    if form is TF32:
        raise InputError("tf32 is not a tensor type. Use f32, and give matmul input_precision='tf32'")
    return form


_AS_NAME = pydantic.PlainSerializer(str)
DType = Annotated[Format, pydantic.PlainValidator(format_of), _AS_NAME]
Precision = Annotated[Format, pydantic.PlainValidator(precision_of), _AS_NAME]
