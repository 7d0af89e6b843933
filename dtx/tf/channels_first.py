"""Rewrites channels-first ops, which have no CPU kernels, as channels-last ops and transposes."""

from typing import Any, NamedTuple

from dtx.ir import DType
from dtx.tf import protos

_IMAGE = "image"  # a tensor in the op's data format
_SIZES = "sizes"  # a vector with one number for each dimension of an image
_OTHER = "other"  # anything that the data format does not affect


class _Roles(NamedTuple):
    """How the data format affects each operand of an op, and its result."""

    operands: tuple[str, ...]
    result: str = _IMAGE


_OPS_BY_ROLES = {
    _Roles((_IMAGE,)): "MaxPool MaxPool3D AvgPool AvgPool3D DepthToSpace SpaceToDepth",
    _Roles((_IMAGE, _OTHER)): "Conv2D Conv3D DepthwiseConv2dNative",
    _Roles((_SIZES, _OTHER, _IMAGE)): (
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"
    ),
    _Roles((_IMAGE, _OTHER, _IMAGE), result=_OTHER): (
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"
    ),
    _Roles((_SIZES, _IMAGE)): "AvgPoolGrad AvgPool3DGrad",
    _Roles((_IMAGE, _IMAGE, _IMAGE)): "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad MaxPool3DGradGrad",
    _Roles((_IMAGE, _SIZES, _SIZES)): "MaxPoolV2",
    _Roles((_IMAGE, _IMAGE, _IMAGE, _SIZES, _SIZES)): "MaxPoolGradV2 MaxPoolGradGradV2",
}
_ROLES = {op: roles for roles, ops in _OPS_BY_ROLES.items() for op in ops.split()}
_CHANNELS_LAST = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}
# The attributes that list numbers for each dimension, and how many each has for one dimension.
_NUMBERS_PER_DIM = {"strides": 1, "dilations": 1, "ksize": 1, "explicit_paddings": 2}


def transpose_channels_first(graph: Any) -> bool:
    """Rewrites a GraphDef and its functions in place, and returns whether anything changed.

    Nodes keep their names and their results.
    """
    changed = _rewrite_all(graph.node, in_function=False)
    for function in graph.library.function:
        if _rewrite_all(function.node_def, in_function=True):
            changed = True
    return changed


def _rewrite_all(nodes: Any, in_function: bool) -> bool:
    channels_first = [node for node in nodes if _is_channels_first(node)]
    for node in channels_first:
        _Rewriter(node, nodes, in_function).rewrite()
    return bool(channels_first)


def _is_channels_first(node: Any) -> bool:
    if node.op not in _ROLES or "data_format" not in node.attr:
        return False
    return node.attr["data_format"].s in _CHANNELS_LAST


class _Rewriter:
    """Adds the channels-last form of one NodeDef to `nodes`, and makes the node a copy of that."""

    def __init__(self, node: Any, nodes: Any, in_function: bool) -> None:
        self._node = node
        self._nodes = nodes
        self._in_function = in_function
        self._old_format = node.attr["data_format"].s
        self._new_format = _CHANNELS_LAST[self._old_format]
        self._to_new = [self._old_format.index(letter) for letter in self._new_format]
        self._to_old = [self._new_format.index(letter) for letter in self._old_format]
        element_type = node.attr["T"].type if "T" in node.attr else DType.float32.value
        self._element_type = protos.AttrValue(type=element_type)
        self._int32 = protos.AttrValue(type=DType.int32.value)

    def rewrite(self) -> None:
        node = self._node
        roles = _ROLES[node.op]
        inputs = list(node.input)
        for position, role in enumerate(roles.operands):
            suffix = f"last_{position}"
            if role == _IMAGE:
                inputs[position] = self._transpose(suffix, inputs[position], self._to_new)
            elif role == _SIZES:
                inputs[position] = self._permute_sizes(suffix, inputs[position])
        result = self._add("channels_last", node.op, inputs, "output", **self._new_attrs())
        if roles.result == _IMAGE:
            result = self._transpose("first", result, self._to_old)

        # A function refers to a result by its label. That is "output" for Identity, and for all
        # the ops that are rewritten here, so the node's users need no change.
        node.op = "Identity"
        node.input[:] = [result]
        for name in list(node.attr):
            if not name.startswith("_"):
                del node.attr[name]
        node.attr["T"].CopyFrom(self._element_type)

    def _new_attrs(self) -> dict[str, Any]:
        attrs = {name: value for name, value in self._node.attr.items() if not name.startswith("_")}
        attrs["data_format"] = protos.AttrValue(s=self._new_format)
        for name, per_dim in _NUMBERS_PER_DIM.items():
            numbers = attrs[name].list.i if name in attrs else []
            if len(numbers) == per_dim * len(self._to_new):
                permuted: list[int] = []
                for dim in self._to_new:
                    permuted += numbers[dim * per_dim : (dim + 1) * per_dim]
                attrs[name] = protos.AttrValue(list={"i": permuted})
        return attrs

    def _transpose(self, suffix: str, image: str, permutation: list[int]) -> str:
        tensor = {
            "dtype": DType.int32.value,
            "tensor_shape": {"dim": [{"size": len(permutation)}]},
            "int_val": permutation,
        }
        value = protos.AttrValue(tensor=tensor)
        # A control edge from the image keeps the constant inside a TF1 loop.
        controls = [] if self._in_function else ["^" + image.partition(":")[0]]
        order = self._add(
            f"{suffix}/order", "Const", controls, "output", dtype=self._int32, value=value
        )
        return self._add(
            suffix, "Transpose", [image, order], "y", T=self._element_type, Tperm=self._int32
        )

    def _permute_sizes(self, suffix: str, sizes: str) -> str:
        attrs = {
            "T": self._node.attr.get("Tshape", self._int32),
            "src_format": protos.AttrValue(s=self._old_format),
            "dst_format": protos.AttrValue(s=self._new_format),
        }
        return self._add(suffix, "DataFormatVecPermute", [sizes], "y", **attrs)

    def _add(self, suffix: str, op: str, inputs: list[str], label: str, **attrs: Any) -> str:
        """Adds a node whose one result has this label, and returns the edge that names it."""
        name = f"{self._node.name}/{suffix}"
        self._nodes.add(name=name, op=op, input=inputs, device=self._node.device, attr=attrs)
        return f"{name}:{label}:0" if self._in_function else name
