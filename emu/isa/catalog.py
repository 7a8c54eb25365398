"""The built-in targets. The first unit that takes a type is its default, for good: add new rows after it."""

import functools
from collections.abc import Mapping
from typing import Any, get_args

from emu.dtypes.formats import BF16, FORMATS
from emu.isa.aliases import names_of
from emu.isa.target import ApproximateInstruction, Target
from emu.isa.units import NARROW_FLOATS, ONE_GROUP, TWO_GROUPS, WAVE32, WAVE64

Row = dict[str, Any]

FP8 = ("e4m3", "e5m2")
FNUZ = ("e4m3fnuz", "e5m2fnuz")
FP6_AND_FP4 = ("e3m2", "e2m3", "e2m1")
BYTES = ("int8", "uint8")

MMA_SIM = {"evidence": "published", "source": "MMA-Sim 2.1.1; no recording"}
DISPUTED = {"evidence": "published", "source": "MMA-Sim 2.1.1; no recording, and Khattak and Mikaitis differ"}
PTX_MATH = {"evidence": "published", "source": "Carleton's ptx-math, checked up to sm_75; recorded on H100 only"}
PTX = {"evidence": "published", "source": "PTX ISA; no recording"}

# The approximate instructions for which a chip returns an H100's bits, with the evidence.
PUBLISHED_TABLES = dict.fromkeys(("ex2", "rcp", "rsqrt", "sqrt", "lg2", "sin", "cos"), PTX_MATH)
H100_TABLES = {key: {"evidence": "recorded", "source": "recorded on H100"} for key in get_args(ApproximateInstruction)}


def _recorded(device: str, **more: Any) -> Row:
    return {"evidence": "recorded", "source": device, **more}


def _assumed(reason: str) -> Row:
    return {"evidence": "assumed", "source": reason}


def _row(instruction: str, a: object, family: str, length: int, evidence: Row, **more: Any) -> Row:
    accumulate = "int32" if family.startswith("int") else "f32"
    row = {"instruction": instruction, "a": a, "accumulate": accumulate, "family": family, "block_length": length}
    return row | evidence | more


def _nvidia(instruction: str, a: object, length: int, bits: int, floor: int, evidence: Row, **more: Any) -> Row:
    """A truncating unit with a float32 accumulator."""
    arithmetic = {"alignment_bits": bits, "exponent_floor": floor, "result_bits": min(bits, 23)}
    return _row(instruction, a, "T", length, evidence, **arithmetic, rounding="toward_zero") | more


def _in_f16(row: Row, **changes: Any) -> list[Row]:
    """A row and its form with a float16 accumulator, whose floor lies as far below float16's exponents."""
    half = {"accumulate": "f16", "exponent_floor": row["exponent_floor"] + 112, "result_bits": 10}
    return [row, row | half | {"rounding": "nearest_even"} | changes]


def _sixteen_bit(instruction: str, length: int, bits: int, floor: int, evidence: Row) -> list[Row]:
    """The float16, bfloat16 and tf32 units of Ampere and later."""
    return [
        *_in_f16(_nvidia(instruction, "f16", length, bits, floor, evidence)),
        _nvidia(instruction, "bf16", length, bits, floor, evidence),
        _nvidia(instruction, "tf32", length // 2, bits, floor, evidence),
    ]


def _nvidia_int8(instruction: str, length: int = 32) -> list[Row]:
    clamps = _assumed("that it clamps once per instruction was recorded on H100 only")
    return [
        _row(instruction, BYTES, "int", length, PTX),
        _row(f"{instruction}.satfinite", BYTES, "int_saturating", length, clamps),
    ]


def _wide_mma(device: str) -> list[Row]:
    """mma.sync on Hopper and B200."""
    *sixteen, tf32 = _sixteen_bit("mma", 16, 25, -133, _recorded(device))
    short = _assumed("recorded on H100 only")
    return [
        *sixteen,
        tf32 | {"source": f"{device}, with K = 4 only; the block length is MMA-Sim's"},
        *_in_f16(_nvidia("mma.m16n8k8", "f16", 8, 25, -133, short)),
        _nvidia("mma.m16n8k8", "bf16", 8, 25, -133, short),
        _nvidia("mma.m16n8k4", "tf32", 4, 25, -133, _recorded(device)),
        *_nvidia_int8("mma"),
    ]


def _fp8_through_f16(evidence: Row) -> Row:
    return _nvidia("mma", FP8, 32, 25, -133, evidence, family="H", mixed_evidence="assumed")


def _blackwell(instruction: str) -> list[Row]:
    return [
        *_sixteen_bit(instruction, 16, 25, -133, MMA_SIM),
        *_in_f16(_nvidia(instruction, FP8 + FP6_AND_FP4, 32, 25, -133, MMA_SIM), **DISPUTED),
        _grouped(f"{instruction}.mxf4", "e8m0", 32),
        *(_grouped(f"{instruction}.mxf4nvf4", *scaling) for scaling in (("e4m3", 16), ("e8m0", 16), ("e8m0", 32))),
        _nvidia(
            f"{instruction}.mxf8f6f4",
            FP8 + FP6_AND_FP4,
            32,
            25,
            -133,
            MMA_SIM,
            family="S",
            scale="e8m0",
            scale_length=32,
        ),
    ]


def _grouped(instruction: str, scale: str, scale_length: int) -> Row:
    return _nvidia(instruction, "e2m1", 64, 35, -139, MMA_SIM, family="G", scale=scale, scale_length=scale_length)


def _amd_int8(length: int) -> Row:
    return _row("mfma", "int8", "int", length, _assumed("exact products and a wrapping sum; no recording"))


def _pairwise(instruction: str, a: str, length: int, longer: dict[str, int]) -> list[Row]:
    """A CDNA2 unit, and its shapes that hold several blocks. They differ only in the sign of a flushed zero."""
    lengths = {instruction: length} | {f"{instruction}.{shape}": k for shape, k in longer.items()}
    return [_row(name, a, "P", length, MMA_SIM, instruction_length=k) for name, k in lengths.items()]


def _rdna_int8() -> list[Row]:
    wrapping = _assumed("exact products and a wrapping sum; no recording")
    return [_row("wmma", BYTES, "int", 16, wrapping), _row("dot4", BYTES, "int", 4, wrapping)]


def _rdna3() -> list[Row]:
    sources = {"wmma": _recorded("W7900, on small integers only"), "dot2": _recorded("W7900")}
    rows = [_row(name, a, "W3", 2, sources[name], alignment_bits=24) for name in sources for a in ("f16", "bf16")]
    return rows + _rdna_int8()


def _rdna4() -> list[Row]:
    """`wmma` takes k in ascending order. Its variants number k by its place in the registers."""

    def row(instruction: str, a: object, length: int, order: tuple[int, ...], **more: Any) -> Row:
        return _row(instruction, a, "W4", length, _recorded("R9700"), alignment_bits=24, group_order=order) | more

    rows = []
    for a in ("f16", "bf16"):
        rows += [row("wmma", a, 4, TWO_GROUPS), row("wmma.wave32", a, 16, WAVE32), row("dot2", a, 2, ONE_GROUP)]
    reordered = {"evidence": "published", "source": "rocjitsu's order, in which the R9700's outputs were stored"}
    return [
        *rows,
        row("wmma", FP8, 8, TWO_GROUPS, mixed_evidence="published"),
        row("wmma.wave64", FP8, 16, WAVE64, **reordered),
        row("dot4", FP8, 4, ONE_GROUP),
        *_rdna_int8(),
    ]


def _x86(instruction: str, family: str, length: int) -> Row:
    return _row(instruction, "uint8", family, length, _recorded("Xeon"), b="int8")


def _nvidia_chip(
    architecture: str, *, shared_kib: int, multiprocessors: int, tables: Mapping[str, Row] = PUBLISHED_TABLES
) -> Row:
    """The limits are NVIDIA's published ones, for the SXM board where there are several."""
    return {
        "defines_nan": True,
        "architecture": architecture,
        "shared_memory_per_block": shared_kib * 1024,
        "threads_per_block": 1024,
        "multiprocessors": multiprocessors,
        "approximations": [{"instruction": instruction} | evidence for instruction, evidence in tables.items()],
    }


def _board(name: str, *, memory_mib: int, l2_mib: float, shared_kib: int, threads: int) -> Row:
    """`shared_kib` and `threads` are those of one multiprocessor."""
    return {
        "name": name,
        "memory_mib": memory_mib,
        "l2_cache": int(l2_mib * 2**20),
        "shared_memory_per_multiprocessor": shared_kib * 1024,
        "threads_per_multiprocessor": threads,
    }


def _amd_chip(gfx: str, *, shared_kib: int = 64, **types: Any) -> Row:
    return {"architecture": gfx, "gfx": gfx, "types": types, "shared_memory_per_block": shared_kib * 1024}


def _amd_without_units(gfx: str, generation: str, **types: Any) -> Row:
    return {"name": gfx, "description": f"AMD {generation}; its matrix units are not modelled"} | _amd_chip(
        gfx, **types
    )


def _descriptions() -> list[Row]:
    floats_by_fma = dict.fromkeys(NARROW_FLOATS, "fma")
    integers_by_fma = {form: "fma" for form in FORMATS.values() if form.kind == "int"}
    ours = _recorded("H100, with edge cases")
    hopper = [
        *_sixteen_bit("wgmma", 16, 25, -133, ours),
        *_in_f16(_nvidia("wgmma", FP8, 32, 13, -133, ours)),
        *_nvidia_int8("wgmma"),
        *_wide_mma("H100"),
        *_in_f16(_fp8_through_f16(ours)),
    ]
    on_mi300x = _recorded("MI300X, 110 outputs in all")
    qemu = {"evidence": "published", "source": "QEMU 7.2, with FPCR at its default; no recording"}
    intels_model = {"evidence": "published", "source": "Intel's reference model; no recording"}
    vnni = [_x86("vpdpbusd", "int", 4), _x86("vpdpbusds", "int_saturating", 4), _x86("vpmaddubsw", "int_pairs", 4)]
    ada_fp8 = _nvidia("mma", FP8, 16, 13, -132, _recorded("RTX 1000 Ada, RTX 4060"))
    return [
        {
            "name": "ieee",
            "description": "IEEE 754 arithmetic, with no matrix unit",
            "defaults": floats_by_fma | integers_by_fma,
        },
        {
            "name": "v100",
            "description": "NVIDIA Volta",
            "aliases": ["sm_70", "volta"],
            **_nvidia_chip("sm_70", shared_kib=96, multiprocessors=80),
            "board": _board("Tesla V100-SXM2-16GB", memory_mib=16384, l2_mib=6, shared_kib=96, threads=2048),
            "units": _in_f16(_nvidia("mma", "f16", 4, 23, -131, _recorded("V100"))),
        },
        {
            "name": "t4",
            "description": "NVIDIA Turing",
            "aliases": ["sm_75", "turing"],
            **_nvidia_chip("sm_75", shared_kib=64, multiprocessors=40),
            "board": _board("Tesla T4", memory_mib=15102, l2_mib=4, shared_kib=64, threads=1024),
            "units": [
                *_in_f16(_nvidia("mma", "f16", 8, 24, -132, MMA_SIM)),
                *_in_f16(_nvidia("mma.m8n8k4", "f16", 4, 23, -131, MMA_SIM)),
                *_nvidia_int8("mma", 16),
            ],
        },
        {
            "name": "a100",
            "description": "NVIDIA Ampere",
            "aliases": ["sm_80", "ampere"],
            **_nvidia_chip("sm_80", shared_kib=163, multiprocessors=108),
            "board": _board("NVIDIA A100-SXM4-80GB", memory_mib=81920, l2_mib=40, shared_kib=164, threads=2048),
            "units": [*_sixteen_bit("mma", 8, 24, -132, _recorded("A100")), *_nvidia_int8("mma")],
        },
        {
            "name": "l40s",
            "description": "NVIDIA Ada",
            "aliases": ["sm_89", "ada"],
            **_nvidia_chip("sm_89", shared_kib=99, multiprocessors=142),
            "board": _board("NVIDIA L40S", memory_mib=45373, l2_mib=96, shared_kib=100, threads=1536),
            "units": [
                *_sixteen_bit("mma", 8, 24, -132, _recorded("RTX 1000 Ada")),
                *_in_f16(ada_fp8, source="RTX 1000 Ada", mixed_evidence="published"),
                *_nvidia_int8("mma"),
            ],
        },
        {
            "name": "h100",
            "description": "NVIDIA Hopper",
            "aliases": ["sm_90", "sm_90a", "hopper"],
            **_nvidia_chip("sm_90", shared_kib=227, multiprocessors=132, tables=H100_TABLES),
            "board": _board("NVIDIA H100 80GB HBM3", memory_mib=81079, l2_mib=50, shared_kib=228, threads=2048),
            "units": [row | ours | {"mixed_evidence": None} for row in hopper],
        },
        {
            "name": "b200",
            "description": "NVIDIA Blackwell, data centre",
            "aliases": ["sm_100", "sm_100a", "b100", "gb200"],
            **_nvidia_chip("sm_100", shared_kib=227, multiprocessors=148),
            "board": _board("NVIDIA B200", memory_mib=182630, l2_mib=126.5, shared_kib=228, threads=2048),
            "units": [
                *_blackwell("tcgen05"),
                _row("tcgen05", BYTES, "int", 32, PTX),
                *_wide_mma("B200"),
                *_in_f16(_fp8_through_f16(_recorded("B200"))),
            ],
        },
        {
            "name": "rtx5090",
            "description": "NVIDIA Blackwell, desktop",
            "aliases": ["sm_120", "sm_120a"],
            **_nvidia_chip("sm_120", shared_kib=99, multiprocessors=170),
            "board": _board("NVIDIA GeForce RTX 5090", memory_mib=32117, l2_mib=96, shared_kib=100, threads=1536),
            "units": [*_blackwell("mma"), *_nvidia_int8("mma")],
        },
        {
            "name": "mi100",
            "description": "AMD CDNA1",
            **_amd_chip("gfx908"),
            "threads_per_block": 1024,
            "multiprocessors": 120,
            "board": _board("AMD Instinct MI100", memory_mib=32768, l2_mib=8, shared_kib=64, threads=2560),
            "aliases": ["gfx908", "cdna1"],
            "units": [_row("mfma", "f16", "E", 4, MMA_SIM), _row("mfma", "bf16", "E", 2, MMA_SIM), _amd_int8(4)],
        },
        {
            "name": "mi250",
            "description": "AMD CDNA2",
            **_amd_chip("gfx90a"),
            "threads_per_block": 1024,
            "multiprocessors": 104,
            "board": _board("AMD Instinct MI250X/MI250", memory_mib=65520, l2_mib=8, shared_kib=64, threads=2048),
            "aliases": ["gfx90a", "cdna2", "mi250x"],
            "units": [
                *_pairwise("mfma", "f16", 4, {"32x32x8": 8, "16x16x16": 16}),
                *_pairwise("mfma_1k", "bf16", 4, {"32x32x8": 8, "16x16x16": 16}),
                *_pairwise("mfma", "bf16", 2, {"32x32x4": 4, "16x16x8": 8}),
                _amd_int8(4),
            ],
        },
        {
            "name": "mi300x",
            "description": "AMD CDNA3",
            **_amd_chip("gfx942", fp8=FNUZ),
            "threads_per_block": 1024,
            "multiprocessors": 304,
            "board": _board("AMD Instinct MI300X", memory_mib=196592, l2_mib=4, shared_kib=64, threads=2048),
            "aliases": ["gfx942", "cdna3"],
            "units": [
                _row("mfma", "f16", "R", 8, on_mi300x, alignment_bits=24),
                _row("mfma", "bf16", "R", 8, on_mi300x, alignment_bits=24),
                _row("mfma", "tf32", "R", 4, on_mi300x, alignment_bits=24),
                _row("mfma", FNUZ, "R2", 16, on_mi300x, alignment_bits=24),
                _amd_int8(16),
            ],
        },
        _amd_without_units("gfx950", "CDNA4", shared_kib=160, fp8=FP8) | {"aliases": ["cdna4"]},
        _amd_without_units("gfx1030", "RDNA2", missing=["bf16"]),
        {
            "name": "gfx1100",
            "description": "AMD RDNA3",
            "aliases": ["rdna3"],
            **_amd_chip("gfx1100"),
            "threads_per_block": 1024,
            "multiprocessors": 48,
            "board": _board("AMD Radeon PRO W7900", memory_mib=49152, l2_mib=6, shared_kib=64, threads=2048),
            "units": _rdna3(),
        },
        {
            "name": "gfx1200",
            "description": "AMD RDNA4",
            "aliases": ["rdna4"],
            **_amd_chip("gfx1200", fp8=FP8),
            "threads_per_block": 1024,
            "multiprocessors": 16,
            "board": _board("AMD Radeon RX 9060 XT", memory_mib=16384, l2_mib=4, shared_kib=64, threads=2048),
            "units": _rdna4(),
        },
        {
            "name": "x86-avx2",
            "description": "x86 with AVX2",
            "aliases": ["avx2"],
            "defaults": floats_by_fma,
            "units": [_x86("vpmaddubsw", "int_pairs", 4)],
        },
        {
            "name": "x86-vnni",
            "description": "x86 with VNNI",
            "aliases": ["vnni", "avx512-vnni"],
            "defaults": floats_by_fma,
            "units": vnni,
        },
        {
            "name": "x86-bf16",
            "description": "x86 with AVX-512 BF16",
            "aliases": ["avx512-bf16", "zen4", "zen5"],
            "defaults": floats_by_fma | {BF16: "vdpbf16ps"},
            "units": [_row("vdpbf16ps", "bf16", "X", 2, _recorded("Zen 5; no Intel CPU was tried")), *vnni],
        },
        {
            "name": "arm-bf16",
            "description": "Arm with BF16",
            "defaults": floats_by_fma | {BF16: "bfdot"},
            "units": [
                _row(name, "bf16", "O", 2, qemu, instruction_length=k) for name, k in (("bfdot", 2), ("bfmmla", 4))
            ],
        },
        {
            "name": "gaudi2",
            "description": "Intel Gaudi 2",
            "units": [_row("mme", "bf16", "C", 8, intels_model, alignment_bits=46)],
        },
        {
            "name": "gaudi3",
            "description": "Intel Gaudi 3",
            "units": [_nvidia("mme", "bf16", 8, 24, -132, intels_model)],
        },
    ]


@functools.cache
def _built_in() -> tuple[Target, ...]:
    return tuple(
        Target.parse(row | {"aliases": [*row.get("aliases", ()), *names_of(row["name"])]}) for row in _descriptions()
    )


def targets() -> dict[str, Target]:
    """The built-in targets, by name."""
    return {target.name: target for target in _built_in()}
