# `make docs` writes this file from the ops' definitions.
# fmt: off
# ruff: noqa: E501

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from emu.dtypes.formats import Format
from emu.isa.target_file import TargetLike

class Tensor(Protocol):
    """A numpy array, a torch tensor, or a value inside `@emu.kernel`."""
    @property
    def shape(self) -> Sequence[Any]: ...
    @property
    def dtype(self) -> Any: ...

class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...

DTypeLike: TypeAlias = str | np.dtype[Any] | type | TorchDType | Format
Int: TypeAlias = int | np.integer[Any]
Real: TypeAlias = float | np.floating[Any] | np.integer[Any]

# A result is of its operands' kind: an array, a torch tensor, or inside `@emu.kernel` a value of that kernel.
Result: TypeAlias = Any

__all__ = ['abs', 'add', 'argmax', 'argmin', 'attention', 'average_pool', 'bitcast', 'broadcast_to', 'cast', 'clip', 'concat', 'conv', 'cos', 'cumsum', 'dequant_matmul', 'dequantize', 'div', 'equal', 'erf', 'exp', 'exp2', 'expand_dims', 'fma', 'gather', 'gather_elements', 'gelu', 'greater', 'greater_equal', 'identity', 'isnan', 'layer_norm', 'less', 'less_equal', 'log', 'logical_and', 'logical_not', 'logical_or', 'matmul', 'max', 'max_pool', 'maximum', 'mean', 'min', 'minimum', 'mul', 'neg', 'nonzero', 'not_equal', 'nvidia_approx', 'pack', 'pad', 'pow', 'prod', 'quantize', 'quantize_mx', 'quantize_nvfp4', 'relu', 'remainder', 'reshape', 'rms_norm', 'round', 'rsqrt', 'scaled_matmul', 'scatter', 'scatter_elements', 'sigmoid', 'silu', 'sin', 'slice', 'softmax', 'sqrt', 'squeeze', 'sub', 'sum', 'tanh', 'top_k', 'transpose', 'truncate_div', 'unpack', 'where', 'wrap']

def abs(x: Tensor | float) -> Result:
    """|x|."""

def add(a: Tensor | float, b: Tensor | float) -> Result:
    """a + b."""

def argmax(x: Tensor | float, axis: Int = -1, *, keepdims: bool = False, ties: Literal['first', 'last'] = 'first') -> Result:
    """Where the greatest element is. A NaN wins. Of equals, `ties` takes the `first` or the `last`."""

def argmin(x: Tensor | float, axis: Int = -1, *, keepdims: bool = False, ties: Literal['first', 'last'] = 'first') -> Result:
    """Where the least element is. A NaN wins here too."""

def attention(q: Tensor | float, k: Tensor | float, v: Tensor | float, mask: Tensor | float | None = None, *, target: TargetLike | None = None, scale: Real | None = None, causal: Literal[False, True, 'bottom_right'] = False, block: Int = 128, instruction: str | None = None, input_precision: Literal['tf32', 'xf32', 'ieee'] | None = None, promote_every: Int | None = None, order: Literal['lanes', 'serial', 'pairwise'] = 'lanes', lanes: Int = 32, masked_row: Literal['zero', 'nan'] = 'zero', out_dtype: DTypeLike | None = None, style: Literal['flash2', 'flash3', 'flash2-torch'] | None = None, key_tile: Int | None = None) -> Result:
    """softmax(q k' * scale + mask) v, for [..., heads, length, width]. `scale` defaults to 1 / sqrt(width).

    If k and v have fewer heads, each serves that many consecutive heads of q. A bool `mask` keeps where it is true, and
    a float one is added; it broadcasts to [..., heads, queries, keys]. With `causal=True` query i sees keys 0 to i, and
    with `"bottom_right"` the last query sees the last key. Each query starts from m = -inf, s = +0 and o = +0, and for
    each `block` of keys in ascending order, in float32 (or float64):

    1. t = (q k' as one chain on the target's unit) * scale, then + mask, not fused. A key that is masked out has -inf.
    2. m' is the greater of m and the greatest t; f = exp(m - m'); p = exp(t - m').
    3. s = s * f + the sum of p in `order`, not fused.
    4. o = one chain over (p rounded to v's type) v, which starts from o * f.

    `promote_every` cuts both chains as it does `matmul`'s.
    A causal query skips the blocks that lie wholly beyond it. The result is o / s, rounded to `out_dtype`, by default
    q's; an 8-bit type saturates. A query that sees no key gives zeros, or NaN with `masked_row="nan"`. A score of NaN
    or +inf gives a row of NaN. As on a device, a masked key's v is still multiplied by 0, so it must be finite.

    A `style` has [that library's steps](libraries.md#flashattention) in place of 1 to 4, and its width of tile unless
    `key_tile` gives one."""

def average_pool(x: Tensor | float, window: Sequence[Int], *, strides: Sequence[Int] | None = None, pads: Sequence[Int] | None = None, dilations: Sequence[Int] | None = None) -> Result:
    """Each window's serial `mean` in row-major order, rounded to x's type. Padding is not counted."""

def bitcast(x: Tensor | float, dtype: DTypeLike) -> Result:
    """The same bits, read as another type of the same width."""

def broadcast_to(x: Tensor | float, shape: Int | Sequence[Int]) -> Result:
    """Repeated along new axes and those of length 1, as numpy does."""

def cast(x: Tensor | float, dtype: DTypeLike, *, rounding: Literal['nearest_even', 'nearest_away', 'toward_zero', 'up', 'down', 'odd', 'stochastic'] = 'nearest_even', saturate: bool = False, flush_subnormals: bool = False, seed: Int | None = None) -> Result:
    """Each element rounded once to `dtype`.

    `rounding` is nearest_even, nearest_away, toward_zero, up, down, odd, or stochastic, which needs `seed`. `saturate`
    clamps overflows and infinities to the largest number. `flush_subnormals` makes a subnormal result a zero of its
    sign. Integers clamp, and take NaN to 0. `tf32` gives float32 with 13 zero bits."""

def clip(x: Tensor | float, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Result:
    """minimum(maximum(x, low), high). Either bound may be left out."""

def concat(tensors: Sequence[Tensor], *, axis: Int = 0) -> Result:
    """Joined along `axis`."""

def conv(x: Tensor | float, w: Tensor | float, *, target: TargetLike | None = None, strides: Sequence[Int] | None = None, pads: Sequence[Int] | None = None, dilations: Sequence[Int] | None = None, groups: Int = 1, instruction: str | None = None, accumulate: DTypeLike | None = None, input_precision: Literal['tf32', 'xf32', 'ieee'] | None = None, promote_every: Int | None = None, split_k: Int | Mapping[str, Any] = 1, remainder_first: Int | None = None) -> Result:
    """Cross-correlation with w [filters, channels / groups, *window], as a `matmul` of x's windows by each group of w.

    k runs over a filter's elements in row-major order: by channel, and within it by position. Padding is +0, and takes
    part. The result is the accumulator."""

def cos(x: Tensor | float) -> Result:
    """The cosine, accurate for x of any size."""

def cumsum(x: Tensor | float, axis: Int = -1, *, accumulate: DTypeLike | None = None, exclusive: bool = False, reverse: bool = False) -> Result:
    """The running serial sums from +0: with `exclusive` each without its own element, with `reverse` from the end."""

def dequant_matmul(x: Tensor | float, w: Tensor | float, scale: Tensor | float, zero_point: Tensor | float | None = None, *, target: TargetLike | None = None, group: Int | None = None, scale_at: Literal['weights', 'output'] = 'weights', weight_dtype: DTypeLike | None = None, bias: Tensor | float | None = None, activation: Literal['relu', 'gelu', 'gelu_tanh', 'silu', 'sigmoid', 'tanh'] | None = None, out_dtype: DTypeLike | None = None, instruction: str | None = None, accumulate: DTypeLike | None = None, input_precision: Literal['tf32', 'xf32', 'ieee'] | None = None, promote_every: Int | None = None, split_k: Int | Mapping[str, Any] = 1, transpose_b: bool = False, remainder_first: Int | None = None) -> Result:
    """activation(x @ ((w - zero_point) * scale) + bias), for x [..., K] and w [K, N].

    A scale or zero point is one value, [N], or with `group` [K / group, N]. `transpose_b` turns w and those round.

    1. w - zero_point is taken in float32, and with `scale_at="weights"` multiplied by the scale.
    2. That is rounded to `weight_dtype`: by default x's type on a matrix unit, and float32 on an IEEE chain. If either
       side is float32, the other is widened to it.
    3. The product is `matmul`'s. With `scale_at="output"` each group of scales is a product of its own, whose result is
       multiplied by its scale, and these are added in order, in float32 and not fused.
    4. In float32 the bias is added, and `activation` (relu, gelu, gelu_tanh, silu, sigmoid or tanh) applied.
    5. The result is rounded to `out_dtype`, by default x's."""

def dequantize(x: Tensor | float, scale: Tensor | float, zero_point: Tensor | float | None = None, *, axis: Int = -1, group: Int | None = None, out_dtype: DTypeLike = 'f32') -> Result:
    """(x - zero_point) * scale, each step rounded, and then rounded to `out_dtype`. It reads MX and NVFP4 too."""

def div(a: Tensor | float, b: Tensor | float) -> Result:
    """a / b, as IEEE 754 divides."""

def equal(a: Tensor | float, b: Tensor | float) -> Result:
    """a == b."""

def erf(x: Tensor | float) -> Result:
    """The error function."""

def exp(x: Tensor | float) -> Result:
    """e to the power x."""

def exp2(x: Tensor | float) -> Result:
    """2 to the power x."""

def expand_dims(x: Tensor | float, axis: Int | Sequence[Int]) -> Result:
    """With an axis of length 1 at each of these positions of the result."""

def fma(a: Tensor | float, b: Tensor | float, c: Tensor | float) -> Result:
    """a * b + c, rounded once."""

def gather(x: Tensor | float, indices: Tensor | float, *, axis: Int = 0) -> Result:
    """The slices of x at these positions of `axis`, as `numpy.take` and ONNX's Gather."""

def gather_elements(x: Tensor | float, indices: Tensor | float, *, axis: Int = 0) -> Result:
    """One element for each index, which replaces its own position along `axis`, as `torch.gather`."""

def gelu(x: Tensor | float, *, approximate: Literal['none', 'tanh'] = 'none') -> Result:
    """x * (1 + erf(x / sqrt(2))) / 2, or its form with `tanh`. -inf gives -0."""

def greater(a: Tensor | float, b: Tensor | float) -> Result:
    """a > b."""

def greater_equal(a: Tensor | float, b: Tensor | float) -> Result:
    """a >= b."""

def identity(x: Tensor | float) -> Result:
    """x, under another name."""

def isnan(x: Tensor | float) -> Result:
    """Whether x is NaN."""

def layer_norm(x: Tensor | float, weight: Tensor | float | None = None, bias: Tensor | float | None = None, *, axis: Int | Sequence[Int] = -1, eps: Real = 1e-05, intermediate: DTypeLike | None = None, order: Literal['lanes', 'serial', 'pairwise', 'torch'] = 'lanes', lanes: Int = 32, out_dtype: DTypeLike | None = None) -> Result:
    """d = x - mean(x); r = rsqrt(mean(d * d) + eps); y = d * r * weight + bias. A row with an infinity gives NaN."""

def less(a: Tensor | float, b: Tensor | float) -> Result:
    """a < b."""

def less_equal(a: Tensor | float, b: Tensor | float) -> Result:
    """a <= b."""

def log(x: Tensor | float) -> Result:
    """The natural logarithm."""

def logical_and(a: Tensor | float, b: Tensor | float) -> Result:
    """a and b."""

def logical_not(x: Tensor | float) -> Result:
    """not x."""

def logical_or(a: Tensor | float, b: Tensor | float) -> Result:
    """a or b."""

def matmul(a: Tensor | float, b: Tensor | float, c: Tensor | float | None = None, *, target: TargetLike | None = None, instruction: str | None = None, accumulate: DTypeLike | None = None, input_precision: Literal['tf32', 'xf32', 'ieee'] | None = None, promote_every: Int | None = None, split_k: Int | Mapping[str, Any] = 1, transpose_a: bool = False, transpose_b: bool = False, remainder_first: Int | None = None) -> Result:
    """a @ b + c on the target's matrix unit, with numpy's broadcasting. The result is the accumulator.

    Each output is one chain in ascending k, which starts from c or +0. `promote_every` starts a new chain after that
    many elements, and adds the chains in float32. `split_k` is a count, or a dict of count, tile, assign, reduce,
    partials and total. With `remainder_first=TILE`, K mod TILE products go first, in blocks of their own.
    `input_precision="tf32"` ignores the low 13 bits of float32 operands."""

def max(x: Tensor | float, axis: Int | Sequence[Int] | None = None, *, keepdims: bool = False) -> Result:
    """As `maximum` gives it, in x's type. That of nothing is -inf, or the type's least value."""

def max_pool(x: Tensor | float, window: Sequence[Int], *, strides: Sequence[Int] | None = None, pads: Sequence[Int] | None = None, dilations: Sequence[Int] | None = None) -> Result:
    """Each window's `max`. Padding takes no part."""

def maximum(a: Tensor | float, b: Tensor | float) -> Result:
    """The greater of a and b. +0 is above -0, and a NaN on either side gives NaN."""

def mean(x: Tensor | float, axis: Int | Sequence[Int] | None = None, *, keepdims: bool = False, accumulate: DTypeLike | None = None, order: Literal['lanes', 'serial', 'pairwise', 'torch'] = 'lanes', lanes: Int = 32) -> Result:
    """The sum divided by the count, which is a float32 or float64. That of nothing is NaN."""

def min(x: Tensor | float, axis: Int | Sequence[Int] | None = None, *, keepdims: bool = False) -> Result:
    """As `minimum` gives it, in x's type. That of nothing is inf, or the type's largest value."""

def minimum(a: Tensor | float, b: Tensor | float) -> Result:
    """The lesser of a and b. -0 is below +0, and a NaN on either side gives NaN."""

def mul(a: Tensor | float, b: Tensor | float) -> Result:
    """a * b."""

def neg(x: Tensor | float) -> Result:
    """-x."""

def nonzero(x: Tensor | float) -> Result:
    """[rank, count]: where x is not zero, in row-major order. The count is known only once it has run."""

def not_equal(a: Tensor | float, b: Tensor | float) -> Result:
    """a != b. On bools it is exclusive or."""

def nvidia_approx(x: Tensor | float, instruction: Literal['ex2', 'rcp', 'rsqrt'], *, flush_subnormals: bool = False) -> Result:
    """NVIDIA's `ex2.approx`, `rcp.approx` or `rsqrt.approx` on float32, with `flush_subnormals` for `.ftz`.

    These are an H100's bits, on any target. A verdict gives the target's evidence for them."""

def pack(x: Tensor | float, *, axis: Int = -1, order: Literal['low_first', 'high_first'] = 'low_first') -> Result:
    """Pairs of 4-bit elements along `axis` as uint8. `order` is low_first or high_first; a lone last one gets a 0."""

def pad(x: Tensor | float, value: Tensor | float | None = None, *, before: Int = 0, after: Int = 0, axis: Int = -1) -> Result:
    """With copies of `value`, by default all-zero bits, at the ends of one axis."""

def pow(a: Tensor | float, b: Tensor | float) -> Result:
    """a to the power b. With b = 2 it is a * a."""

def prod(x: Tensor | float, axis: Int | Sequence[Int] | None = None, *, keepdims: bool = False, accumulate: DTypeLike | None = None, order: Literal['lanes', 'serial', 'pairwise'] = 'lanes', lanes: Int = 32) -> Result:
    """The product, from 1."""

def quantize(x: Tensor | float, scale: Tensor | float, zero_point: Tensor | float | None = None, *, dtype: DTypeLike, axis: Int = -1, group: Int | None = None, method: Literal['divide', 'reciprocal'] = 'divide', rounding: Literal['nearest_even', 'nearest_away', 'toward_zero', 'up', 'down'] = 'nearest_even', saturate: bool = True) -> Result:
    """x / scale + zero_point, as `dtype`.

    For an integer type the quotient is rounded to a whole number, NaN to 0, then the zero point is added, and the sum
    is clamped. For a float type the zero point is added first, and `saturate` is as in `cast`."""

def quantize_mx(x: Tensor | float, dtype: DTypeLike, *, axis: Int = -1, group: Int = 32, scale_rule: Literal['floor', 'ceil', 'rceil', 'even'] = 'floor') -> tuple[Result, Result]:
    """OCP MX blocks: the elements, and an e8m0 scale for each group.

    With m a group's greatest magnitude, and E the exponent of `dtype`'s largest number, the scale's exponent is:

    | `scale_rule` | Exponent, clamped to ±127 |
    |---|---|
    | `floor` (OCP's) | floor(log2 m) - E |
    | `ceil` | ceil(log2 m) - E |
    | `rceil` | ceil(log2 q), where q is m / the largest number, rounded |
    | `even` | as `floor`, after m is rounded to `dtype`'s precision, with ties away from zero |

    An element is x / scale, rounded with saturation. A group with NaN or an infinity gets a NaN scale and zeros."""

def quantize_nvfp4(x: Tensor | float, tensor_scale: Tensor | float | None = None, *, axis: Int = -1, method: Literal['divide', 'reciprocal', 'torchao', 'vllm'] = 'divide') -> tuple[Result, Result]:
    """NVFP4: e2m1 elements, and an e4m3 scale for each 16. Both are rounded with saturation.

    With m a group's greatest magnitude, t the `tensor_scale` (by default 1), and s the group's rounded scale:

    | `method` | The scale | An element | A group with NaN or an infinity |
    |---|---|---|---|
    | `divide` | m / 6 / t | x / (s * t), or 0 if s is 0 | A NaN scale, and zeros |
    | `reciprocal` | m / 6 / t | x * (1 / (s * t)), or 0 if s is 0 | A NaN scale, and zeros |
    | `torchao` | m / 6 / t, and at least 2^-6 | x * (1 / t / s) | An infinity saturates. NaN is as above. |
    | `vllm` | G * (m * rcp(6)) | x * rcp(s * rcp(G)), or x * 0 if s is 0 | An infinity saturates. m passes over a NaN, which becomes 6. |

    `torchao` is that library's PyTorch code as a CPU runs it. In `vllm`, rcp is `nvidia_approx`'s with flushing, and the
    global scale G is 1 / t, taken in t's type: to state any G exactly, give t as float64. It follows the source of
    vLLM's kernel, which we have not run on a GPU."""

def relu(x: Tensor | float) -> Result:
    """maximum(x, +0): -0 gives +0, and NaN gives NaN."""

def remainder(a: Tensor | float, b: Tensor | float, *, sign_of: Literal['a', 'b'] = 'b') -> Result:
    """As Python's `%`, or with `sign_of="a"` as C's `fmod`. A zero b gives NaN, or for integers an error."""

def reshape(x: Tensor | float, shape: Int | Sequence[Int]) -> Result:
    """The elements in row-major order, in another shape. One length may be -1, to take what is left."""

def rms_norm(x: Tensor | float, weight: Tensor | float | None = None, *, axis: Int | Sequence[Int] = -1, eps: Real = 1e-05, intermediate: DTypeLike | None = None, order: Literal['lanes', 'serial', 'pairwise', 'torch'] = 'lanes', lanes: Int = 32, out_dtype: DTypeLike | None = None) -> Result:
    """r = rsqrt(mean(x * x) + eps); y = x * r * weight. An infinity gives NaN, and the rest of its row zeros."""

def round(x: Tensor | float, *, rounding: Literal['nearest_even', 'toward_zero', 'up', 'down'] = 'nearest_even') -> Result:
    """A whole number of x's type. `up` is the ceiling, and `down` the floor."""

def rsqrt(x: Tensor | float) -> Result:
    """1 / sqrt(x)."""

def scaled_matmul(a: Tensor | float, b: Tensor | float, scale_a: Tensor | float, scale_b: Tensor | float, *, target: TargetLike | None = None, scale_out: Tensor | float | None = None, out_dtype: DTypeLike = 'f32', group: Int | None = None, instruction: str | None = None, accumulate: DTypeLike | None = None, promote_every: Int | None = None, split_k: Int | Mapping[str, Any] = 1, transpose_a: bool = False, transpose_b: bool = False, remainder_first: Int | None = None) -> Result:
    """(a * scale_a) @ (b * scale_b), for a [..., M, K] and b [..., K, N]. A transposed operand's scale is transposed too.

    | Scales | `scale_a`, `scale_b` | Order of operations |
    |---|---|---|
    | per tensor | one value | `matmul`'s sum, then fma(sum, scale_a * scale_b, +0) in float32 |
    | per row and column | [M, 1] or [M]; [1, N] or [N] | (sum * scale_b) * scale_a; or as above, if scale_b is one value |
    | per block | [M or M / 128, K / 128]; [K / 128, N or N / 128] | from y = +0, for each 128 of K in order, y = fma(its own sum, scale_a * scale_b, y) |
    | per group | [M, K / 128] and [K / 128, N] | likewise, but y = fma(its own sum * scale_a, scale_b, y) |
    | MX, of type e8m0 | [M, K / 32]; [K / 32, N] | inside Blackwell's unit: [family S, or G](arithmetic.md) for e2m1 x e2m1 |
    | NVFP4, of type e4m3 | [M, K / 16]; [K / 16, N] | family G |

    A last block may be short, and `group` replaces the 128, 32 or 16 along K. The first four are the orders of
    `torch._scaled_mm` on an H100. The float32 result is rounded to `out_dtype`. For a type of 8 bits or fewer it is first multiplied
    by `scale_out`, and saturates. On a wider type `scale_out` has no effect, as in cuBLASLt. Without `promote_every`,
    this is PyTorch's `use_fast_accum=True`."""

def scatter(x: Tensor | float, indices: Tensor | float, updates: Tensor | float, *, axis: Int = 0, reduce: Literal['add', 'mul', 'max', 'min'] | None = None) -> Result:
    """Writes `updates` where `gather` would read."""

def scatter_elements(x: Tensor | float, indices: Tensor | float, updates: Tensor | float, *, axis: Int = 0, reduce: Literal['add', 'mul', 'max', 'min'] | None = None) -> Result:
    """Writes `updates` where `gather_elements` would read."""

def sigmoid(x: Tensor | float) -> Result:
    """1 / (1 + exp(-x))."""

def silu(x: Tensor | float) -> Result:
    """x * sigmoid(x). -inf gives -0."""

def sin(x: Tensor | float) -> Result:
    """The sine, accurate for x of any size."""

def slice(x: Tensor | float, start: Int | None = None, stop: Int | None = None, step: Int = 1, *, axis: Int = 0) -> Result:
    """start:stop:step along one axis, by Python's rules."""

def softmax(x: Tensor | float, *, axis: Int = -1, scale: Real = 1.0, block: Int | None = None, order: Literal['lanes', 'serial', 'pairwise', 'torch'] = 'lanes', lanes: Int = 32, masked_row: Literal['zero', 'nan'] = 'nan', intermediate: DTypeLike | None = None, out_dtype: DTypeLike | None = None) -> Result:
    """exp(scale * x), normalised along `axis`. `scale` may have any sign, or be zero.

    1. t = x * scale, with the scale first rounded to the working type.
    2. With no `block`, in two passes: m is the greatest t, and s is the sum of exp(t - m).
    3. With a `block`, online: from m = -inf and s = +0, for each run of that many elements in ascending order, m' is
       the greater of m and the run's greatest t, and s = s * exp(m - m') + the run's sum of exp(t - m'), not fused.
    4. y = exp(t - m) / s, which is then rounded to `out_dtype`, by default x's.

    With an `intermediate` of f16 or bf16, and no block, t - m, its exponential and the finished s are rounded to it.
    `order="torch"` has the exp and the sums of [PyTorch on an NVIDIA GPU](libraries.md#pytorchs-softmax-sums-and-norms).
    A row in which t is all -inf gives NaN, or zeros with `masked_row="zero"`. One with NaN or +inf gives NaN."""

def sqrt(x: Tensor | float) -> Result:
    """The square root, correctly rounded."""

def squeeze(x: Tensor | float, axis: Int | Sequence[Int]) -> Result:
    """Without these axes, which have length 1."""

def sub(a: Tensor | float, b: Tensor | float) -> Result:
    """a - b."""

def sum(x: Tensor | float, axis: Int | Sequence[Int] | None = None, *, keepdims: bool = False, accumulate: DTypeLike | None = None, order: Literal['lanes', 'serial', 'pairwise', 'torch'] = 'lanes', lanes: Int = 32) -> Result:
    """The sum. That of nothing is +0."""

def tanh(x: Tensor | float) -> Result:
    """The hyperbolic tangent."""

def top_k(x: Tensor | float, k: Int, *, axis: Int = -1, largest: bool = True) -> tuple[Result, Result]:
    """The k greatest or least elements in order, and their positions. NaN is above inf, and equals keep their order."""

def transpose(x: Tensor | float, axes: Int | Sequence[Int] | None = None) -> Result:
    """The axes in the given order, or reversed."""

def truncate_div(a: Tensor | float, b: Tensor | float) -> Result:
    """a / b for integers, toward zero. A zero b is an error."""

def unpack(x: Tensor | float, dtype: DTypeLike, *, axis: Int = -1, order: Literal['low_first', 'high_first'] = 'low_first', length: Int | None = None) -> Result:
    """The inverse of `pack`. Give `length` if it is odd."""

def where(condition: Tensor | float, a: Tensor | float, b: Tensor | float) -> Result:
    """The bits of a where `condition` is true, and otherwise those of b."""

def wrap(x: Tensor | float, dtype: DTypeLike) -> Result:
    """An integer's low bits as another integer type, as a cast in C. `cast` would clamp."""
