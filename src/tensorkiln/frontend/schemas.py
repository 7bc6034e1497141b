"""Reads what the standard says about an operator: its operands, attributes and function body."""

# The `onnx` package's stubs leave out much of `OpSchema`.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend import microsoft_schemas
from tensorkiln.frontend.attributes import Attributes, check_names, type_name
from tensorkiln.frontend.items import Absent, Item, TensorSequence, describe
from tensorkiln.frontend.legacy_schemas import legacy_schema
from tensorkiln.frontend.nodes import Body, OnnxNode, function_body
from tensorkiln.frontend.onnx_core import AttributeProto, FunctionProto, NodeProto, TypeProto, defs
from tensorkiln.frontend.tensors import ONNX_CODES, onnx_type_name, tensor_type
from tensorkiln.graph.ir import Value

NEWEST_OPSET = defs.schema_version_map()[""][1]

_Option = defs.OpSchema.FormalParameterOption
_DTYPES = {f"tensor({onnx_type_name(code)})": dtype for dtype, code in ONNX_CODES.items()}


class _Parameter:
    def __init__(self, formal: defs.OpSchema.FormalParameter) -> None:
        self.name = formal.name
        self.is_optional = formal.option == _Option.Optional
        # An optional that holds something stands for that thing.
        types = {t[len("optional(") : -1] if t.startswith("optional(") else t for t in formal.types}
        self.dtypes = [dtype for name, dtype in _DTYPES.items() if name in types]
        self.kinds: dict[type, bool] = {
            Value: any(t.startswith("tensor(") for t in types),
            TensorSequence: any(t.startswith("seq(") for t in types),
            Absent: any(t.startswith("optional(") for t in formal.types),
        }
        self.type_variable = formal.type_str if formal.is_homogeneous else None


class Schema:
    """Holds one version of an operator, copied from the `onnx` extension, which is slow to ask."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self._schema = schema
        self.since: int = schema.since_version
        self.title = f"{schema.name}-{self.since}"
        self.has_body: bool = schema.has_function or schema.has_context_dependent_function
        self._parameters = list(map(_Parameter, schema.inputs))
        self._input_types: list[str] = [formal.type_str for formal in schema.inputs]
        self.output_types: list[str] = [formal.type_str for formal in schema.outputs]
        """The name of each one's type variable, or of its one type."""
        self._operand_counts = range(schema.min_input, schema.max_input + 1)
        self._result_counts = range(schema.min_output, schema.max_output + 1)
        attributes = schema.attributes
        self.attribute_types: dict[str, int] = {
            name: a.type.value for name, a in attributes.items()
        }
        self._required = [name for name, a in attributes.items() if a.required]
        defaults = {
            name: AttributeProto.FromString(a._default_value) for name, a in attributes.items()
        }
        self.defaults: Attributes = {name: a for name, a in defaults.items() if a.type}

    def input_type(self, position: int) -> str:
        return self._input_types[min(position, len(self._input_types) - 1)]

    def check(self, operands: Sequence[Item | None], attributes: Attributes, results: int) -> None:
        count = len(operands)
        # Optional inputs before a variadic one count towards the least, as in Loop.
        while count < self._operand_counts[0] and self._parameters[count].is_optional:
            count += 1
        _check_count(count, self._operand_counts, "input")
        _check_count(results, self._result_counts, "output")
        self._check_operands(operands)
        check_names(attributes, self.attribute_types, self.title)
        for name, attribute in attributes.items():
            if attribute.type != self.attribute_types[name]:
                found, wanted = type_name(attribute.type), type_name(self.attribute_types[name])
                raise ModelError(f"attribute {name!r} must be of type {wanted}, but is {found}")
        for name in self._required:
            if name not in attributes:
                raise ModelError(f"attribute {name!r} is missing")

    def _check_operands(self, operands: Sequence[Item | None]) -> None:
        bound: dict[str | None, DType] = {}
        for position, operand in enumerate(operands):
            parameter = self._parameters[min(position, len(self._parameters) - 1)]
            if operand is None:
                if not parameter.is_optional:
                    raise ModelError(f"input {parameter.name} is missing")
            elif not parameter.kinds[type(operand)]:
                raise ModelError(f"input {parameter.name} cannot be {describe(operand)}")
            elif not isinstance(operand, Value):
                continue
            elif operand.dtype not in parameter.dtypes:
                raise ModelError(
                    f"input {parameter.name} is {operand.dtype}, but {self.title} takes "
                    + ", ".join(map(str, parameter.dtypes))
                )
            elif parameter.type_variable:
                earlier = bound.setdefault(parameter.type_variable, operand.dtype)
                if earlier is not operand.dtype:
                    raise ModelError(
                        f"input {parameter.name} is {operand.dtype}, but must have the type of an "
                        f"earlier input, {earlier}"
                    )

    def body(
        self,
        node: OnnxNode,
        operands: Sequence[Value | None],
        attributes: Attributes,
        opsets: Mapping[str, int],
    ) -> Body:
        """Returns the standard's definition of this node in terms of other operators."""
        schema, opset = self._schema, opsets[node.domain]
        fixed: list[int] = schema.function_opset_versions
        tailored: list[int] = schema.context_dependent_function_opset_versions
        # A body may be written in a later opset than its operator. It brings its own imports.
        version = max((v for v in fixed + tailored if v <= opset), default=min(fixed + tailored))
        if version in fixed:
            data = schema.get_function_with_opset_version(version)
        else:
            call = _call_proto(node, operands, attributes).SerializeToString()
            types = [_type_proto(operand).SerializeToString() for operand in operands]
            try:
                data = schema.get_context_dependent_function_with_opset_version(
                    version, call, types
                )
            except Exception as error:  # C++ exceptions arrive as classes with no common base.
                raise ModelError(f"it does not fit {self.title}: {error}") from None
        if not data:
            raise UnsupportedError(
                f"{self.title} has no definition for these inputs and attributes"
            )
        function = FunctionProto.FromString(data)
        # A tailored body declares every output, but only defines those that the node asks for.
        function.output[:] = [
            name if wanted else ""
            for name, wanted in zip(function.output, node.outputs, strict=False)
        ]
        return function_body(function, opsets)


def _check_count(count: int, allowed: range, noun: str) -> None:
    if count not in allowed:
        bound, limit = ("least", allowed[0]) if count < allowed[0] else ("most", allowed[-1])
        wanted = limit if len(allowed) == 1 else f"at {bound} {limit}"
        raise ModelError(f"it has {count} {noun}{'s' * (count != 1)}, but must have {wanted}")


def _call_proto(
    node: OnnxNode, operands: Sequence[Value | None], attributes: Attributes
) -> NodeProto:
    call = NodeProto(op_type=node.op_type, domain=node.domain)
    call.input.extend(f"x{j}" if operand else "" for j, operand in enumerate(operands))
    call.output.extend(f"y{j}" if name else "" for j, name in enumerate(node.outputs))
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    return call


def _type_proto(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return tensor_type(ONNX_CODES[value.dtype], shape)


@lru_cache(maxsize=1024)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    if not 0 < opset < 1 << 31:
        return None
    if domain in microsoft_schemas.SIGNATURES:
        declared = microsoft_schemas.microsoft_schema(domain, op_type)
        return Schema(declared) if declared else None
    if (domain, op_type) == ("", "Constant"):  # ONNX Runtime reads all its forms in any opset.
        opset = NEWEST_OPSET
    try:
        return Schema(defs.get_schema(op_type, opset, domain))
    except defs.SchemaError:
        legacy = None if domain else legacy_schema(op_type)
        return Schema(legacy) if legacy else None
