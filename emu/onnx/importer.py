"""From an ONNX graph to a kernel. `operators` has a function for each operator, and the rest are expanded."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from emu.dtypes.formats import Array, format_of
from emu.errors import InputError, UnsupportedError, located
from emu.kernels.building import Builder, UnknownValueError
from emu.kernels.deferred import DeferredKernel
from emu.kernels.graph import Kernel, is_name
from emu.kernels.trace import Symbol
from emu.kernels.types import TensorType
from emu.onnx.files import array_of, format_of_code
from emu.onnx.operators import OPERATORS, RUNTIME_OPERATORS
from emu.onnx.operators.table import Call, Handler, NeedsLengthsError

OLDEST_OPSET = 11
MAX_FUNCTION_DEPTH = 32
MAX_EXPANDED_NODES = 200_000

# From opset 7 to 11 these only gained types, negative axes or optional attributes, so the older forms are read too.
_ONLY_EXTENDED = re.compile(
    r"Reduce\w+|Arg(Max|Min)|Conv(Transpose)?|(Max|Average)Pool|(Log)?Softmax|(Uns|S)queeze|PRelu|Gemm|MatMul|Concat"
    r"|Flatten|Gather|Split|Equal|Greater|Less|Constant|Cast|Max|Min|Sum"
)


def import_model(model: Any) -> Kernel:
    _check_operators(model)
    _check_expansion(model)
    initialized = {tensor.name for tensor in model.graph.initializer}
    inputs = {entry.name: _declared_type(entry) for entry in model.graph.input if entry.name not in initialized}
    try:
        return _build(model, inputs, {})
    except (NeedsLengthsError, UnknownValueError):
        return DeferredKernel(
            inputs, tuple(entry.name for entry in model.graph.output), functools.partial(_build, model)
        )


def _versions(owner: Any) -> dict[str, int]:
    return {entry.domain.removeprefix("ai.onnx"): entry.version for entry in owner.opset_import}


def _schema(node: Any, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opset) if node.domain in ("", "ai.onnx") else None
    except onnx.defs.SchemaError:
        return None


def _check_operators(model: Any) -> None:
    opset, newest = _versions(model).get("", 0), onnx.defs.onnx_opset_version()
    changed = [node for node in model.graph.node if opset < OLDEST_OPSET and not _is_same_in_oldest(node, opset)]
    if changed or opset > newest:
        raise UnsupportedError(
            f"the model has opset {opset}, but {OLDEST_OPSET} to {newest} are imported. "
            "Convert it with onnx.version_converter"
        )
    own = {(function.domain, function.name) for function in model.functions}
    lacking: dict[str, list[str]] = {}
    for node in (node for owner in (model.graph, *model.functions) for node in owner.node):
        schema = _schema(node, opset)
        is_known = _handler(node, schema) or (schema and (schema.has_function or schema.has_context_dependent_function))
        if not is_known and (node.domain, node.op_type) not in own:
            lacking.setdefault(_full_name(node), []).append(repr(_label(node)))
    if lacking:
        lines = [
            f"  {name}: {', '.join(nodes[:8])}{f' and {len(nodes) - 8} more' * (len(nodes) > 8)}"
            for name, nodes in lacking.items()
        ]
        raise UnsupportedError("\n".join(["these operators are not imported:", *lines]))


def _check_expansion(model: Any) -> None:
    """Thirty functions that each call the next one twice stand for a billion nodes, so they are counted first."""
    bodies = {(function.domain, function.name): function.node for function in reversed(model.functions)}

    @functools.cache
    def nodes_within(domain: str, name: str, depth: int) -> int:
        if (domain, name) not in bodies or depth >= MAX_FUNCTION_DEPTH:  # The import refuses what is deeper.
            return 0
        return sum(1 + nodes_within(node.domain, node.op_type, depth + 1) for node in bodies[domain, name])

    count = sum(nodes_within(node.domain, node.op_type, 0) for node in model.graph.node)
    if count > MAX_EXPANDED_NODES:
        raise InputError(f"the model's functions expand to {count:,} nodes; the limit is {MAX_EXPANDED_NODES:,}")


def _is_same_in_oldest(node: Any, opset: int) -> bool:
    schema = _schema(node, OLDEST_OPSET)
    is_extended = opset >= 7 and _ONLY_EXTENDED.fullmatch(node.op_type)
    is_standard = node.domain in ("", "ai.onnx")
    return not is_standard or bool(is_extended or (schema and schema.since_version <= opset))


def _full_name(node: Any) -> str:
    return f"{node.domain.removeprefix('ai.onnx')}.{node.op_type}".lstrip(".")


def _handler(node: Any, schema: Any) -> Handler | None:
    """A standard operator needs a schema at the model's opset. ONNX Runtime's own have none."""
    return OPERATORS.get(node.op_type) if schema else RUNTIME_OPERATORS.get(_full_name(node))


def _label(node: Any) -> str:
    return str(node.name or next(iter(node.output), ""))


def _declared_type(entry: Any) -> TensorType:
    with located(f"input {entry.name!r}"):
        if not entry.type.tensor_type.HasField("shape"):
            raise UnsupportedError("it is not a tensor of known rank. Sequences and optionals are not imported")
        shape = [
            length.dim_value
            if length.HasField("dim_value") and length.dim_value >= 0
            else length.dim_param or f"{entry.name}_{axis}"
            for axis, length in enumerate(entry.type.tensor_type.shape.dim)
        ]
        return TensorType(format_of_code(entry.type.tensor_type.elem_type), tuple(shape))


def _build(model: Any, inputs: Mapping[str, TensorType], values: Mapping[str, Array]) -> Kernel:
    graph = model.graph
    names = [*(tensor.name for tensor in graph.initializer), *(name for node in graph.node for name in node.output)]
    builder = Builder(inputs, [*inputs, *names], values)
    scope = dict(builder.symbols)

    def define(name: str, symbol: Symbol) -> None:
        if name in scope:
            raise InputError(f"the value {name!r} is defined twice")
        scope[name] = symbol
        if is_name(name):
            builder.bind(name, symbol)

    with builder.recording():
        for tensor in graph.initializer:
            define(tensor.name, builder.constant(array_of(tensor)))
        for node in graph.node:
            builder.stem = next(filter(is_name, node.output), "value")
            with located(f"node {_label(node)!r} ({node.op_type})"):
                for name, symbol in _import_node(
                    model, builder, node, scope, {}, _versions(model).get("", 0), 0
                ).items():
                    define(name, symbol)
    outputs = [entry.name for entry in graph.output]
    if missing := [name for name in outputs if name not in builder.symbols]:
        raise InputError(f"nothing computes the output {missing[0]!r}, or it cannot be a name")
    return builder.kernel(outputs).with_origin(model)


def _import_node(
    model: Any,
    builder: Builder,
    node: Any,
    scope: Mapping[str, Symbol],
    outer: Mapping[str, Any],
    opset: int,
    depth: int,
) -> dict[str, Symbol]:
    """`outer` has the attributes of the call whose body the node is in."""
    if missing := [name for name in node.input if name and name not in scope]:
        raise InputError(f"its input {missing[0]!r} is not computed before it")
    operands, schema = [scope.get(name) if name else None for name in node.input], _schema(node, opset)
    function = next(
        (found for found in model.functions if (found.domain, found.name) == (node.domain, node.op_type)), None
    )
    defaults = [item.default_value for item in schema.attributes.values() if item.default_value.type] if schema else []
    attributes = {item.name: item for item in (function.attribute_proto if function else defaults)}
    for item in node.attribute:
        if found := outer.get(item.ref_attr_name) if item.ref_attr_name else item:
            attributes[item.name] = found
    results = None
    if (schema or not function) and (handler := _handler(node, schema)):
        call = Call(builder, {key: _attribute(item) for key, item in attributes.items()}, opset, len(node.output))
        try:
            results = handler(call, *operands)
        except (TypeError, KeyError, IndexError, AttributeError, ZeroDivisionError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"its inputs or attributes are not valid for it ({type(error).__name__}: {error})"
            ) from None
    if results is None:
        if depth >= MAX_FUNCTION_DEPTH:
            raise InputError(f"functions call each other more than {MAX_FUNCTION_DEPTH} deep")
        function = function or _body(schema, node, attributes, operands, opset)
        inner = {name: x for name, x in zip(function.input, operands, strict=False) if x is not None}
        for step in function.node:
            present = onnx.NodeProto()
            present.CopyFrom(step)
            present.input[:] = ["" if name in function.input and name not in inner else name for name in step.input]
            inner |= _import_node(
                model, builder, present, inner, attributes, _versions(function).get("", opset), depth + 1
            )
        results = [inner.get(name) for name in function.output]
    results = list(results) if isinstance(results, list | tuple) else [results]
    if any(name and x is None for name, x in zip(node.output, results + [None] * len(node.output), strict=False)):
        raise InputError(f"it has {len(node.output)} outputs, which is more than it can give")
    return {
        name: x if isinstance(x, Symbol) else builder.constant(x)
        for name, x in zip(node.output, results, strict=False)
        if name
    }


def _attribute(item: Any) -> Any:
    value = onnx.helper.get_attribute_value(item)
    return (
        array_of(value)
        if isinstance(value, onnx.TensorProto)
        else value.decode(errors="replace")
        if isinstance(value, bytes)
        else value
    )


def _body(schema: Any, node: Any, attributes: Mapping[str, Any], operands: Sequence[Symbol | None], opset: int) -> Any:
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        raise UnsupportedError(f"it needs the operator {node.op_type}, which is not imported")
    versions = (
        schema.function_opset_versions if schema.has_function else schema.context_dependent_function_opset_versions
    )
    version = max([number for number in versions if number <= opset] or [min(versions)])
    if schema.has_function:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    whole = onnx.helper.make_node(node.op_type, node.input, node.output)
    for key, item in attributes.items():
        whole.attribute.append(item)
        whole.attribute[-1].name = key
    types = [onnx.TypeProto() if x is None else type_proto(TensorType(format_of(x.dtype), x.shape)) for x in operands]
    text = schema.get_context_dependent_function_with_opset_version(
        version, whole.SerializeToString(), [item.SerializeToString() for item in types]
    )
    if not (body := onnx.FunctionProto.FromString(text)).node:
        raise UnsupportedError("ONNX has no function body for it with these inputs and attributes")
    return body


def type_proto(found: TensorType) -> Any:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(found.dtype.dtype), found.shape)
