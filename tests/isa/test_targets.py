"""The catalog against the published parameters, and target files."""

import numpy as np
import pytest
from gemm_cases import edge_products
from support import bits, normal, same_bits, tensor

import emu
from emu.check.evidence import evidence_of
from emu.errors import InputError
from emu.isa.families import parse_unit
from emu.isa.selection import Product
from emu.isa.target import TypeSupport
from emu.isa.target_file import find_target, to_toml
from emu.isa.tuned import TunedMachine

# targets | instruction | types | accumulator | family and block length, then the family's own parameters.
PUBLISHED = """
v100 | mma | f16 | f32 | T 4 23 -131 23 toward_zero
v100 | mma | f16 | f16 | T 4 23 -19 10 nearest_even
t4 | mma.m8n8k4 | f16 | f32 | T 4 23 -131 23 toward_zero
t4 | mma.m8n8k4 | f16 | f16 | T 4 23 -19 10 nearest_even
t4 a100 l40s | mma | f16 | f32 | T 8 24 -132 23 toward_zero
t4 a100 l40s | mma | f16 | f16 | T 8 24 -20 10 nearest_even
a100 l40s | mma | bf16 | f32 | T 8 24 -132 23 toward_zero
a100 l40s | mma | tf32 | f32 | T 4 24 -132 23 toward_zero
l40s | mma | e4m3 e5m2 | f32 | T 16 13 -132 13 toward_zero
l40s | mma | e4m3 e5m2 | f16 | T 16 13 -20 10 nearest_even
h100 b200 rtx5090 h100/wgmma b200/tcgen05 | mma | f16 bf16 | f32 | T 16 25 -133 23 toward_zero
h100 b200 rtx5090 h100/wgmma b200/tcgen05 | mma | f16 | f16 | T 16 25 -21 10 nearest_even
h100 b200 rtx5090 h100/wgmma b200/tcgen05 | mma | tf32 | f32 | T 8 25 -133 23 toward_zero
h100 b200 | mma.m16n8k8 | f16 bf16 | f32 | T 8 25 -133 23 toward_zero
h100 b200 | mma.m16n8k8 | f16 | f16 | T 8 25 -21 10 nearest_even
h100 b200 | mma.m16n8k4 | tf32 | f32 | T 4 25 -133 23 toward_zero
h100 | wgmma | e4m3 e5m2 | f32 | T 32 13 -133 13 toward_zero
h100 | wgmma | e4m3 e5m2 | f16 | T 32 13 -21 10 nearest_even
h100 b200 | mma | e4m3 e5m2 | f32 | H 32 25 -133 23 toward_zero
h100 b200 | mma | e4m3 e5m2 | f16 | H 32 25 -21 10 nearest_even
rtx5090 b200/tcgen05 | mma | e4m3 e5m2 e3m2 e2m3 e2m1 | f32 | T 32 25 -133 23 toward_zero
rtx5090 b200/tcgen05 | mma | e4m3 e5m2 e3m2 e2m3 e2m1 | f16 | T 32 25 -21 10 nearest_even
b200/tcgen05.mxf8f6f4 rtx5090 | mma.mxf8f6f4 | e4m3 e5m2 e3m2 e2m3 e2m1 | f32 | S 32 25 -133 23 toward_zero e8m0 32
b200/tcgen05.mxf4 rtx5090 | mma.mxf4 | e2m1 | f32 | G 64 35 -139 23 toward_zero e8m0 32
b200/tcgen05.mxf4nvf4 rtx5090 | mma.mxf4nvf4 | e2m1 | f32 | G 64 35 -139 23 toward_zero e8m0 32
b200/tcgen05.mxf4nvf4 rtx5090 | mma.mxf4nvf4 | e2m1 | f32 | G 64 35 -139 23 toward_zero e8m0 16
b200/tcgen05.mxf4nvf4 rtx5090 | mma.mxf4nvf4 | e2m1 | f32 | G 64 35 -139 23 toward_zero e4m3 16
mi100 | mfma | f16 | f32 | E 4
mi100 | mfma | bf16 | f32 | E 2
mi250 | mfma | f16 | f32 | P 4 4
mi250 | mfma.32x32x8 | f16 | f32 | P 4 8
mi250 | mfma.16x16x16 | f16 | f32 | P 4 16
mi250 | mfma_1k | bf16 | f32 | P 4 4
mi250 | mfma_1k.32x32x8 | bf16 | f32 | P 4 8
mi250 | mfma_1k.16x16x16 | bf16 | f32 | P 4 16
mi250 | mfma | bf16 | f32 | P 2 2
mi250 | mfma.32x32x4 | bf16 | f32 | P 2 4
mi250 | mfma.16x16x8 | bf16 | f32 | P 2 8
mi300x | mfma | f16 bf16 | f32 | R 8 24
mi300x | mfma | tf32 | f32 | R 4 24
mi300x | mfma | e4m3fnuz e5m2fnuz | f32 | R2 16 24
t4 | mma | int8 uint8 | int32 | int 16
t4 | mma.satfinite | int8 uint8 | int32 | int_saturating 16
a100 l40s h100 b200 rtx5090 h100/wgmma b200/tcgen05 | mma | int8 uint8 | int32 | int 32
a100 l40s h100 b200 rtx5090 h100/wgmma.satfinite | mma.satfinite | int8 uint8 | int32 | int_saturating 32
mi100 mi250 | mfma | int8 | int32 | int 4
mi300x | mfma | int8 | int32 | int 16
gfx1100 gfx1100/dot2 | wmma | f16 bf16 | f32 | W3 2 24
gfx1200 | dot2 | f16 bf16 | f32 | W4 2 24 (0,)
gfx1200 | wmma | f16 bf16 | f32 | W4 4 24 (0, 1)
gfx1200 | wmma.wave32 | f16 bf16 | f32 | W4 16 24 (0, 1, 4, 5, 2, 3, 6, 7)
gfx1200 | dot4 | e4m3 e5m2 | f32 | W4 4 24 (0,)
gfx1200 | wmma | e4m3 e5m2 | f32 | W4 8 24 (0, 1)
gfx1200 | wmma.wave64 | e4m3 e5m2 | f32 | W4 16 24 (0, 2, 1, 3)
gfx1100 gfx1200 | wmma | int8 uint8 | int32 | int 16
gfx1100 gfx1200 | dot4 | int8 uint8 | int32 | int 4
gaudi2 | mme | bf16 | f32 | C 8 46
gaudi3 | mme | bf16 | f32 | T 8 24 -132 23 toward_zero
arm-bf16 | bfdot | bf16 | f32 | O 2 2
arm-bf16 | bfmmla | bf16 | f32 | O 2 4
x86-bf16 | vdpbf16ps | bf16 | f32 | X 2
x86-vnni x86-bf16 | vpdpbusd | uint8 | int32 | int 4
x86-vnni x86-bf16 | vpdpbusds | uint8 | int32 | int_saturating 4
x86-vnni x86-bf16 x86-avx2 | vpmaddubsw | uint8 | int32 | int_pairs 4
"""


def test_every_unit_has_its_published_parameters():
    expected = set()
    for line in PUBLISHED.strip().splitlines():
        chips, instruction, types, accumulate, parameters = line.split(" | ")
        for target, _, own in (chip.partition("/") for chip in chips.split()):
            expected |= {(target, own or instruction, name, accumulate, parameters) for name in types.split()}

    def parameters_of(unit):
        return " ".join(str(value) for key, value in unit.arithmetic().items() if key != "accumulate")

    actual = {
        (name, unit.instruction, a.name, unit.accumulate.name, parameters_of(unit))
        for name, target in emu.targets().items()
        for unit in target.units
        for a in unit.a
    }
    assert actual == expected


@pytest.mark.parametrize(
    ("target", "defaults"),
    [
        ("v100", "f16=mma"),
        ("t4", "f16=mma int8=mma"),
        ("l40s", "bf16=mma e4m3=mma tf32=mma f32=fma"),
        ("h100", "f16=wgmma bf16=wgmma tf32=wgmma e4m3=wgmma int8=wgmma f64=fma"),
        ("b200", "f16=tcgen05 e5m2=tcgen05 e2m1=tcgen05 int8=tcgen05"),
        ("mi250", "f16=mfma bf16=mfma_1k"),
        ("mi300x", "bf16=mfma e4m3fnuz=mfma"),
        ("x86-avx2", "uint8=vpmaddubsw bf16=fma"),
        ("x86-vnni", "uint8=vpdpbusd"),
        ("x86-bf16", "bf16=vdpbf16ps f16=fma uint8=vpdpbusd"),
        ("arm-bf16", "bf16=bfdot"),
        ("gfx1100", "f16=wmma bf16=wmma int8=wmma"),
        ("gfx1200", "f16=wmma e4m3=wmma int8=wmma"),
    ],
)
def test_defaults_stay_for_good(target, defaults):
    actual = {f"{form}={name}" for form, name in find_target(target).default_instructions().items()}
    assert set(defaults.split()) <= actual


@pytest.mark.parametrize(
    ("target", "position", "changes"),
    [
        (
            "h100",
            2,
            {
                "block_length": 8,
                "alignment_bits": 24,
                "exponent_floor": -132,
                "result_bits": 22,
                "rounding": "nearest_even",
            },
        ),
        ("h100", 1, {"block_length": 32, "alignment_bits": 14, "exponent_floor": -10, "rounding": "toward_zero"}),
        ("l40s", 4, {"block_length": 32, "alignment_bits": 14, "result_bits": 14, "family": "H"}),
        ("mi100", 0, {"block_length": 2}),
        ("mi250", 0, {"block_length": 2}),
        ("mi300x", 1, {"block_length": 4, "alignment_bits": 25, "family": "R2"}),
        ("gfx1100", 1, {"alignment_bits": 25}),
        ("gfx1200", 1, {"block_length": 32, "alignment_bits": 25, "group_order": tuple(range(8))}),
        ("gaudi2", 0, {"block_length": 4}),
        ("arm-bf16", 0, {"instruction_length": 8}),
    ],
)
def test_the_edge_cases_notice_a_changed_parameter(target, position, changes):
    unit = find_target(target).units[position]
    cases = list(edge_products(np.random.default_rng(0), unit.a[0], unit.b[0], unit.accumulate, 40, 35, 40))

    def results(unit):
        return np.stack([bits(TunedMachine().chain(Product(unit, unit.a[0], unit.b[0]), *case[1:])) for case in cases])

    for key, value in changes.items():
        assert (results(parse_unit(dict(unit) | {key: value})) != results(unit)).any(), key


def facts(target):
    """Every field but the chip's names, its units and the evidence."""
    fields = target.model_dump(exclude={"name", "description", "aliases", "units", "defaults"})
    return fields | {"approximations": [entry.instruction for entry in target.approximations]}


@pytest.mark.parametrize("name", emu.targets())
def test_a_base_gives_everything_but_its_evidence(name, tmp_path):
    (tmp_path / "first.toml").write_text(f'version = 1\nbase = "{name}"')
    (tmp_path / "second.toml").write_text('version = 1\nbase = "first.toml"\nmultiprocessors = 3')
    base, copy = emu.targets()[name], find_target(tmp_path / "second.toml")
    assert facts(copy) == facts(base) | {"multiprocessors": 3}
    assert (copy.name, copy.aliases) == ("second", ())
    assert copy.default_instructions() == base.default_instructions()
    assert {entry.evidence for entry in (*copy.units, *copy.approximations)} <= {"assumed"}


@pytest.mark.parametrize("base", ["", 'base = "mi300x"', 'base = "gfx1030"'])
@pytest.mark.parametrize("name", [name for name, target in emu.targets().items() if target.gfx])
def test_gfx_alone_gives_that_chips_types_and_no_architecture(name, base, tmp_path):
    chip = emu.targets()[name]
    (path := tmp_path / "chip.toml").write_text(f'version = 1\n{base}\ngfx = "{chip.gfx}"')
    assert find_target(path).types == chip.types == TypeSupport.implied_by(chip.gfx)
    assert base or find_target(path).architecture is None


@pytest.mark.parametrize(("name", "evidence"), [("h100", "recorded"), ("a100", "published"), ("mi300x", "assumed")])
def test_the_evidence_for_an_approximation_is_the_chips(name, evidence):
    kernel = emu.kernel(x=("f32", [4]))(lambda x: emu.nvidia_approx(x, "ex2"))
    assert evidence_of(kernel, find_target(name))["evidence"] == evidence


@pytest.mark.parametrize("name", emu.targets())
def test_a_printed_target_reads_back_with_its_arithmetic_but_not_its_evidence(name, tmp_path):
    original = emu.targets()[name]
    (tmp_path / "chip.toml").write_text(to_toml(original))
    copy = find_target(tmp_path / "chip.toml")
    assert [(unit.a, unit.b, unit.arithmetic()) for unit in copy.units] == [
        (unit.a, unit.b, unit.arithmetic()) for unit in original.units
    ]
    assert facts(copy) == facts(original)
    assert copy.default_instructions() == original.default_instructions()
    assert {entry.evidence for entry in (*copy.units, *copy.approximations)} <= {"assumed"}


CHIP = """version = 1
base = "h100"
[[units]]
instruction = "wgmma"
a = "f16"
accumulate = "f32"
family = "T"
block_length = 16
alignment_bits = 10
exponent_floor = -133
result_bits = 23
rounding = "toward_zero"
"""


def test_a_file_replaces_only_the_units_that_it_gives(tmp_path):
    (path := tmp_path / "chip.toml").write_text(CHIP)
    assert emu.matmul(tensor([1, 2**-10, 2**-11], "f16"), tensor([1, 1, 1], "f16"), target=path) == 1 + 2**-10
    x = normal(np.random.default_rng(0), "bf16", (40, 40))
    same_bits(emu.matmul(x, x, target=str(path)), emu.matmul(x, x, target="h100"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "'version' is missing"),
        ("version = 1", "version = 2", "Upgrade emu"),
        ('"h100"', '"h10"', "base: unknown target 'h10'. Did you mean 'h100'"),
        ('"h100"', '"chip.toml"', "cycle"),
        ("alignment_bits", "alignment", "Did you mean 'alignment_bits'"),
        ("alignment_bits = 10", "", "family T needs alignment_bits"),
        ("block_length = 16", "block_length = 0", "block_length"),
        ('base = "h100"', 'architecture = "hopper"', "not an architecture such as"),
        ('base = "h100"', "threads_per_block = 0", "threads_per_block"),
        ('base = "h100"', 'types = { fp8 = ["e4m4"] }', "unknown type 'e4m4'"),
        ('base = "h100"', 'approximations = [{ instruction = "exp" }]', "Did you mean 'ex2'"),
        ('base = "h100"', 'approximations = [{ instruction = "rcp" }, { instruction = "rcp" }]', "given twice"),
        ('"wgmma"', '"wgmma."', "not a name such as"),
        ('a = "f16"', 'a = "int8"', "family T takes"),
        ('base = "h100"', 'defaults = { f16 = "wgma" }', "Did you mean 'wgmma'"),
    ],
)
def test_bad_files(tmp_path, old, new, message):
    (path := tmp_path / "chip.toml").write_text(CHIP.replace(old, new))
    with pytest.raises(InputError, match=f"chip.toml: .*{message}"):
        find_target(path)
