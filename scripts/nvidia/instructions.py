"""The instructions to record, each as a CUDA kernel around one line of PTX."""

from typing import NamedTuple

PTX_TYPES = {"int8": "s8", "uint8": "u8", "int32": "s32"}
WIDTHS = {"tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8, "int8": 8, "uint8": 8}


class Matrix(NamedTuple):
    """`instruction` is emu's name for it, and `depth` is its K."""

    instruction: str
    a: str
    b: str
    accumulate: str
    depth: int

    @property
    def name(self) -> str:
        return "_".join(map(str, self)).replace(".", "_")

    @property
    def ptx(self) -> str:
        a, b, d = (PTX_TYPES.get(name, name) for name in (self.a, self.b, self.accumulate))
        clamp = ".satfinite" * self.instruction.endswith("satfinite")
        if self.instruction.startswith("wgmma"):
            return f"wgmma.mma_async.sync.aligned.m64n8k{self.depth}.{d}.{a}.{b}{clamp}"
        return f"mma.sync.aligned.m16n8k{self.depth}.row.col{clamp}.{d}.{a}.{b}.{d}"


def _matrix_instructions() -> list[Matrix]:
    fp8 = [(a, b) for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2")]
    sixteen_bit = [("f16", "f32"), ("f16", "f16"), ("bf16", "f32")]
    found = [Matrix("mma.m16n8k8", a, a, into, 8) for a, into in sixteen_bit]
    found.append(Matrix("mma.m16n8k4", "tf32", "tf32", "f32", 4))
    for name in ("wgmma", "mma"):
        found += [Matrix(name, a, a, into, 16) for a, into in sixteen_bit]
        found.append(Matrix(name, "tf32", "tf32", "f32", 8))
        found += [Matrix(name, a, b, into, 32) for a, b in fp8 for into in ("f32", "f16")]
        for variant in (name, f"{name}.satfinite"):
            found += [Matrix(variant, a, b, "int32", 32) for a in ("int8", "uint8") for b in ("int8", "uint8")]
    return found


MATRIX_INSTRUCTIONS = _matrix_instructions()

# Four warps compute 64 x 8 outputs. a is [M, K] and b is [N, K], and all three arrays are read as 32-bit words.
_MATRIX_KERNEL = r"""
extern "C" __global__ void {name}(const unsigned *a, const unsigned *b, unsigned *c, int k_words, int c_words) {{
    int group = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    int row = (blockIdx.z * gridDim.y + blockIdx.y) * 64 + threadIdx.x / 32 * 16 + group;
    a += row * k_words + lane;
    b += (blockIdx.z * gridDim.x + blockIdx.x) * 8 * k_words;
    c += row * c_words + (blockIdx.x * 4 + lane) * {per_row};
    {kind} d[2 * {per_row}];
    for (int i = 0; i < 2 * {per_row}; i++) d[i] = (({kind} *)c)[i / {per_row} * 8 * c_words + i % {per_row}];
    for (int k = 0; k < k_words; k += {words}) {{
        unsigned x[4];
        for (int i = 0; i < {words} / 2; i++) x[i] = a[i % 2 * 8 * k_words + k + i / 2 * 4];
        {step}
    }}
    for (int i = 0; i < 2 * {per_row}; i++) (({kind} *)c)[i / {per_row} * 8 * c_words + i % {per_row}] = d[i];
}}"""
_MMA_STEP = r"""unsigned y[2];
        for (int i = 0; i < {words} / 4; i++) y[i] = b[group * k_words + k + i * 4 + lane];
        asm volatile("{ptx} {d}, {x}, {y}, {d};" : {outputs} : {inputs});"""
# b goes through shared memory, as two core matrices of 8 rows by 16 bytes.
_WGMMA_STEP = r"""__shared__ __align__(128) unsigned tile[64];
        __syncthreads();
        int at = threadIdx.x;
        if (at < 64) tile[at] = b[at % 32 / 4 * k_words + k + at / 32 * 4 + at % 4];
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        unsigned long long descriptor = (__cvta_generic_to_shared(tile) & 0x3FFFF) >> 4 | 8ull << 16 | 8ull << 32;
        asm volatile("{{ .reg .pred p; setp.eq.b32 p, 0, 0; wgmma.fence.sync.aligned; {ptx} {d}, {x}, {y}, p{flags};"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}"
                     : {outputs} : {inputs} : "memory");"""


def matrix_kernel(matrix: Matrix) -> str:
    words, per_row = matrix.depth * WIDTHS[matrix.a] // 32, 1 if matrix.accumulate == "f16" else 2
    kind, constraint = ("float", "f") if matrix.accumulate == "f32" else ("unsigned", "r")
    is_wgmma = matrix.instruction.startswith("wgmma")
    counts = {"d": 2 * per_row, "x": words // 2, "y": 1 if is_wgmma else words // 4}
    numbers = iter(range(sum(counts.values())))
    lists = {name: "{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}" for name, count in counts.items()}
    inputs = [f'"r"({name}[{index}])' for name in "xy" for index in range(counts[name])]
    if is_wgmma:
        lists["y"], inputs[-1] = lists["y"].strip("{}"), '"l"(descriptor)'
    step = (_WGMMA_STEP if is_wgmma else _MMA_STEP).format(
        ptx=matrix.ptx,
        words=words,
        flags="" if matrix.accumulate == "int32" else ", 1, 1, 0" if WIDTHS[matrix.a] == 16 else ", 1, 1",
        outputs=", ".join(f'"+{constraint}"(d[{index}])' for index in range(counts["d"])),
        inputs=", ".join(inputs),
        **lists,
    )
    return _MATRIX_KERNEL.format(name=matrix.name, kind=kind, per_row=per_row, words=words, step=step)


class Scalar(NamedTuple):
    ptx: str
    source: str
    result: str
    operands: int = 1

    @property
    def name(self) -> str:
        return self.ptx.replace(".", "_")


APPROXIMATE = [
    Scalar(f"{op}.approx{flush}.f32", "f32", "f32") for op in ("ex2", "rcp", "rsqrt") for flush in (".ftz", "")
]
SCALAR_INSTRUCTIONS = [
    *(Scalar(f"cvt.{mode}.{into}.f32", "f32", into) for into in ("f16", "bf16") for mode in ("rn", "rz", "rm", "rp")),
    *(Scalar(f"cvt.{mode}.tf32.f32", "f32", "tf32") for mode in ("rn", "rna", "rz")),
    *(Scalar(f"cvt.rn.satfinite.{into}x2.f32", "f32", into) for into in ("e4m3", "e5m2")),
    *(Scalar(f"cvt.rn.f16x2.{source}x2", source, "f16") for source in ("e4m3", "e5m2")),
    *(Scalar(f"cvt.rn.{into}.f64", "f64", into) for into in ("f32", "f16", "bf16")),
    *(Scalar(f"cvt.f32.{source}", source, "f32") for source in ("f16", "bf16")),
    *(Scalar(f"cvt.{mode}.s32.f32", "f32", "int32") for mode in ("rni", "rzi")),
    Scalar("cvt.rn.f32.s64", "int64", "f32"),
    *(
        Scalar(f"{op}.rn.{name}", name, name, count)
        for name in ("f32", "f16", "bf16")
        for op, count in (("add", 2), ("sub", 2), ("mul", 2), ("fma", 3))
    ),
    *(Scalar(f"{op}.f32", "f32", "f32", 2) for op in ("div.rn", "div.full", "max.NaN", "min.NaN")),
    Scalar("sqrt.rn.f32", "f32", "f32"),
    *APPROXIMATE,
]

_SCALAR_KERNEL = r"""
extern "C" __global__ void {name}(const {source} *x, {result} *y, long long count) {{
    long long i = blockIdx.x * 256ll + threadIdx.x;
    if (i >= count) return;
    {register} value;
    asm volatile("{ptx} %0, {operands};" : "={constraint}"(value) : {inputs});
    y[i] = value;
}}"""
_C_TYPES = {8: "unsigned char", 16: "unsigned short", 32: "unsigned", 64: "unsigned long long"}
_CONSTRAINTS = {"unsigned short": "h", "unsigned": "r", "unsigned long long": "l", "float": "f"}


def _c_type(name: str, paired: bool = False) -> str:
    return "float" if name == "f32" else _C_TYPES[(WIDTHS.get(name) or int(name[-2:])) * (1 + paired)]


def scalar_kernel(scalar: Scalar) -> str:
    """An instruction on pairs gets one element, in the low half."""
    held, produced = _c_type(scalar.source, scalar.ptx.endswith("x2")), _c_type(scalar.result, "x2" in scalar.ptx)
    operands = [f"%{index + 1}" for index in range(scalar.operands)] * (2 if scalar.ptx.endswith("x2.f32") else 1)
    return _SCALAR_KERNEL.format(
        name=scalar.name,
        source=_c_type(scalar.source),
        result=_c_type(scalar.result),
        register=produced,
        ptx=scalar.ptx,
        operands=", ".join(operands),
        constraint=_CONSTRAINTS[produced],
        inputs=", ".join(f'"{_CONSTRAINTS[held]}"(({held})x[i + {index} * count])' for index in range(scalar.operands)),
    )


def cuda_source() -> str:
    return "\n".join([*map(matrix_kernel, MATRIX_INSTRUCTIONS), *map(scalar_kernel, SCALAR_INSTRUCTIONS)])
