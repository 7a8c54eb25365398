"""Whole sets of inputs for a kernel, aimed at the edges of its ops."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from emu.check.chains import is_plain_product, is_windowed, k_axes, operands_of
from emu.check.edge_products import Random, edge_operands, edge_starts, pick, stored
from emu.check.pair import as_float64
from emu.dtypes.cast import converted
from emu.dtypes.formats import E2M1, E4M3, F32, F64, TF32, Array, Format
from emu.errors import EmuError, InputError, located, unknown
from emu.host.float_mode import keeping_subnormals
from emu.isa.selection import unit_for
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node
from emu.kernels.inputs import Range, bound, domains, generate
from emu.kernels.op import scalar
from emu.kernels.ops.block_quantization import NVFP4_GROUP
from emu.kernels.registry import ops
from emu.kernels.types import TensorType, element_count, type_of
from emu.testing.edge_values import background, edge_classes, midpoints, neighbours, plant

KINDS_TO_OMIT = ("nan", "infinity", "subnormal", "negative_zero")

_SHORT = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17)
_RAGGED = (*_SHORT, 31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 130, 256, 257)
# At and around the ends of the first, second and third tile of each usual size.
_TILED = tuple(
    sorted({count * tile + more for tile in (16, 32, 64, 128, 256) for count in (1, 2, 3) for more in (-1, 0, 1, 2)})
)
_SHARE_TILED = 0.4
_MOST_ELEMENTS = 1 << 16


class Generator:
    def __init__(
        self,
        kernel: Kernel,
        target: Target | None,
        given: Mapping[str, Array],
        lengths: Mapping[str, int],
        ranges: Mapping[str, Range],
        without: Collection[str] = (),
    ) -> None:
        self.kernel, self.target, self.given, self.ranges = kernel, target, dict(given), dict(ranges)
        self.lengths, self.without = dict(lengths), {str(kind).lower().replace("-", "_") for kind in without}
        if strays := self.without - set(KINDS_TO_OMIT):
            raise unknown("kind of value", min(strays), KINDS_TO_OMIT)
        if strays := self.ranges.keys() - (kernel.inputs.keys() - self.given.keys()):
            raise unknown("generated input", min(strays), [name for name in kernel.inputs if name not in self.given])
        if not kernel.inputs.keys() - self.given.keys():
            raise InputError("every input is given, so there is nothing to vary")
        named = (length for declared in kernel.inputs.values() for length in declared.shape if isinstance(length, str))
        self.free = [name for name in dict.fromkeys(named) if name not in self.lengths]
        mentioned = (value for node in kernel.nodes for value in node.options.values() if isinstance(value, Format))
        reads_tf32 = any(node.options.get("input_precision") == "tf32" for node in kernel.nodes)
        forms = [*(kernel.types[name].dtype for node in kernel.nodes for name in node.names), *mentioned]
        if reads_tf32:
            forms.append(TF32)
        self.destinations = tuple(dict.fromkeys(forms))
        self._types: dict[tuple[int, ...], tuple[dict[str, TensorType], dict[str, Range]] | None] = {}

    def choices(self, name: str) -> tuple[int, ...]:
        """The lengths to try for a dimension. One that is in the outputs need not be long, unless it is the last."""
        shapes = [self.kernel.types[output].shape for output in self.kernel.outputs]
        return _SHORT if any(name in shape[:-1] for shape in shapes) else _RAGGED

    def types(self, chosen: Mapping[str, int]) -> tuple[dict[str, TensorType], dict[str, Range]] | None:
        """Every value's type, and the ranges that must hold. None if the kernel does not take these lengths."""
        if (key := tuple(chosen[name] for name in self.free)) not in self._types:
            self._types[key] = None
            inputs = {
                name: bound(declared, self.lengths | dict(chosen)) for name, declared in self.kernel.inputs.items()
            }
            with suppress(EmuError) if self.free else located("the kernel"):
                graph = self.kernel.specialised(inputs | self.given)
                types = graph.infer(inputs)
                # A function's domain is an edge like any other, but indices and scales must make sense.
                quantised = any(node.op.scales or node.op.quantizes_by for node in graph.nodes)
                kept = {
                    name: span
                    for name, span in domains(graph, types).items()
                    if quantised or not types[name].dtype.is_float
                }
                self._types[key] = types, kept | self.ranges
        return self._types[key]

    def random_lengths(self, rng: Random) -> dict[str, int]:
        """In some examples, one or two dimensions reach past whole tiles. The others then stay short, for speed."""
        if rng.random() < _SHARE_TILED and (tiled := self._tiled_lengths(rng)):
            return tiled
        for attempt in range(2000):
            factor = pick(rng, (1, 2, 16, 32, 128)) if attempt else 1  # Groups and packing need multiples.
            chosen = {name: pick(rng, self.choices(name)) * pick(rng, (1, factor)) for name in self.free}
            if (size := self._size(chosen)) is not None and size <= _MOST_ELEMENTS << attempt // 20:
                return chosen
        raise InputError(f"no lengths of {', '.join(self.free)} that were tried fit the kernel. Give them with --dim")

    def _tiled_lengths(self, rng: Random) -> dict[str, int] | None:
        """Where the tensors come out too large, the short dimensions give way, so that long ones stay likely."""
        for attempt in range(20):
            factor = pick(rng, (1, 2, 16, 32, 128)) if attempt else 1
            names = rng.permutation(self.free)[: pick(rng, (1, 1, 2))]
            long = {str(name): pick(rng, _TILED) * pick(rng, (1, factor)) for name in names}
            for short in (_SHORT, _SHORT[:5], _SHORT[:2]):
                chosen = {name: pick(rng, short) * pick(rng, (1, factor)) for name in self.free} | long
                if (size := self._size(chosen)) is None:
                    break
                if size <= _MOST_ELEMENTS:
                    return chosen
        return None

    def _size(self, chosen: Mapping[str, int]) -> int | None:
        """The elements of the largest input or output. None if the kernel does not take these lengths."""
        if not (typed := self.types(chosen)):
            return None
        return max(element_count(typed[0][name].shape) or 0 for name in (*self.kernel.inputs, *self.kernel.outputs))

    @keeping_subnormals
    def example(self, rng: Random, lengths: Mapping[str, int] | None = None) -> dict[str, Array]:
        typed = self.types(self.random_lengths(rng) if lengths is None else lengths)
        assert typed
        (types, ranges), inputs = typed, dict[str, Array]()
        for name in self.kernel.inputs:
            if name in self.given:
                inputs[name] = self.given[name]
            elif name in ranges:
                inputs[name] = _within(rng, name, types[name], ranges[name])
            else:
                inputs[name] = np.array(background(rng, types[name].dtype, types[name].lengths, self.destinations))
        open_inputs = inputs.keys() - self.given.keys() - ranges.keys()
        for node in self.kernel.nodes if rng.random() < 0.6 else ():
            with np.errstate(all="ignore"):
                inputs |= {name: x for name, x in self._aimed(rng, node, types, inputs).items() if name in open_inputs}
        for name in [name for name in inputs if name not in self.given]:
            classes = self.classes(types[name].dtype, ranges.get(name))
            for _ in range(pick(rng, (0, 0, 1, 1, 2, 3))):
                plant(rng, inputs[name], pick(rng, list(classes.values())), pick(rng, (0, 0, 0.02, 0.25, 2)))
            inputs[name] = self.allowed(inputs[name])
        return inputs

    def classes(self, form: Format, span: Range | None) -> dict[str, Array]:
        classes = edge_classes(form, self.destinations)
        if span is None:
            return classes
        inside = {name: x[(span[0] <= as_float64(x)) & (as_float64(x) <= span[1])] for name, x in classes.items()}
        ends = stored(np.array(span), form)
        inside["end of range"] = ends[(span[0] <= as_float64(ends)) & (as_float64(ends) <= span[1])]
        return {name: x for name, x in inside.items() if x.size} or {
            "inside": generate("", TensorType(form, (4,)), 0, span)
        }

    def allowed(self, x: Array) -> Array:
        """With 1 for each value of a kind that is to be left out."""
        form = type_of(x).dtype
        if not (self.without and form.is_float):
            return x
        values = as_float64(x)
        kinds = {
            "nan": np.isnan(values),
            "infinity": np.isinf(values),
            "subnormal": (values != 0) & (abs(values) < 2.0**form.lowest_exponent),
            "negative_zero": (values == 0) & np.signbit(values),
        }
        x[np.any([kinds[kind] for kind in self.without], 0)] = scalar(1, form)
        return x

    def _source(self, name: object) -> str | None:
        """The input that a value is, or is a cast of."""
        made_by = next((node for node in self.kernel.nodes if name in node.names), None)
        if made_by and made_by.is_a(ops.cast, ops.identity):
            return self._source(made_by.args["x"])
        return str(name) if name in self.kernel.inputs else None

    def _aimed(
        self, rng: Random, node: Node, types: dict[str, TensorType], inputs: dict[str, Array]
    ) -> dict[str, Array]:
        if is_plain_product(node) and not is_windowed(node):
            return self._for_product(rng, node, types)
        if node.op.quantizes_by and (name := self._source(node.args["x"])) and inputs[name].size:
            known = {**self.kernel.constants, **inputs}
            if all(source in known for key, source in node.args.items() if key != "x" and isinstance(source, str)):
                args = node.op.with_numbers(node.arguments(known | {node.args["x"]: inputs[name]}))
                return {name: _at_boundaries(rng, node, args, types[name].dtype)}
        return {}

    def _for_product(self, rng: Random, node: Node, types: dict[str, TensorType]) -> dict[str, Array]:
        own = node.argument_types(types)
        keys, axes = operands_of(node), k_axes(node, own)
        names, forms = [self._source(node.args[key]) for key in keys], [own[key].dtype for key in keys]
        shapes = [
            np.moveaxis(np.broadcast_to(0, own[key].lengths), axis, -1).shape
            for key, axis in zip(keys, axes, strict=True)
        ]
        if not (all(names) and all(form.is_float and form.has_zero for form in forms) and shapes[0][-1]):
            return {}
        product = self.target and unit_for(self.target, *node.op.requests(own, node.options)[0])
        results = [F64 if forms[0] == F64 else F32, *(form for form in self.destinations if form.is_float)]
        aim, window = pick(rng, results), product and product.unit.alignment_bits
        least = sum(form.lowest_exponent - form.fraction_bits for form in forms)
        top = pick(
            rng, (0, 0, 0, 12, aim.highest_exponent, aim.highest_exponent - 1, aim.lowest_exponent - 2, least + 4)
        )
        top = min(max(top, least), sum(form.highest_exponent for form in forms))
        edge = pick(rng, (window or pick(rng, (13, 24, 25)), aim.fraction_bits + 1))
        gaps = pick(rng, ([edge], range(max(edge - 2, 0), edge + 4), [edge, 2 * edge, edge + 13], range(edge + 6)))
        operands = edge_operands(rng, shapes, forms, top, gaps)
        aimed = {
            str(name): np.array(stored(np.moveaxis(x, -1, axis), types[str(name)].dtype), order="C")
            for name, x, axis in zip(names, operands, axes, strict=True)
        }
        if (start := self._source(node.args.get("c"))) and types[start].dtype.is_float:
            sums = np.resize((operands[0][..., :1] * operands[1].reshape(-1)[0]).reshape(-1), types[start].lengths)
            aimed[start] = stored(edge_starts(rng, sums, types[start].dtype, top, edge + 4), types[start].dtype)
        return aimed


def _within(rng: Random, name: str, wanted: TensorType, span: Range) -> Array:
    with located(f"input {name!r}"):
        x = generate(name, wanted, int(rng.integers(2**62)), span)
    if wanted.dtype.is_float and rng.random() < 0.4:  # A power of two keeps a tie a tie.
        with np.errstate(all="ignore"):
            powers = np.exp2(np.floor(np.log2(abs(as_float64(x))))) * np.sign(as_float64(x))
        return np.array(
            stored(np.where((span[0] <= powers) & (powers <= span[1]), powers, as_float64(x)), wanted.dtype)
        )
    return x


def _at_boundaries(rng: Random, node: Node, args: dict[str, Array], form: Format) -> Array:
    """Values that a quantiser's scale takes to, or next to, the midpoints of its result's values."""
    shape, options = args["x"].shape, node.options
    result = options.get("dtype", E2M1)
    steps = midpoints(result)[rng.integers(len(midpoints(result)), size=shape)] * (rng.integers(2, size=shape) * 2 - 1)
    if node.op.quantizes_by == "given_scale":
        scales = ops.dequantize(
            np.ones(shape, np.int8), args["scale"], axis=options["axis"], group=options["group"], out_dtype="f64"
        )
    else:
        steps = np.moveaxis(steps.clip(-result.largest, result.largest), options["axis"], -1)
        groups = steps.reshape(-1, options.get("group", NVFP4_GROUP))
        tops = (
            [result.largest]
            if node.op.quantizes_by == "rounded_scale"
            else [result.largest, *np.array([1, 2 - 2.0**-9, 1.9375]) * 2.0**result.highest_exponent]
        )
        groups[:, 0] = np.array(tops)[rng.integers(len(tops), size=len(groups))]
        own = 2.0 ** rng.integers(-6, 6, (len(groups), 1))
        if node.op.quantizes_by == "rounded_scale":
            own = as_float64(stored(own * (1 + rng.random(own.shape)), E4M3)) * as_float64(
                args.get("tensor_scale", np.ones(()))
            ).reshape(())
        steps, scales = np.moveaxis((groups * own).reshape(steps.shape), -1, options["axis"]), 1
    x = np.array(converted(stored(steps * scales, form), form), order="C")
    if (near := neighbours(flat := x.reshape(-1), form)).size == 2 * flat.size and rng.random() < 0.6:
        flat[:] = np.concatenate([flat, near]).reshape(3, -1)[rng.integers(3, size=flat.size), np.arange(flat.size)]
    return x
