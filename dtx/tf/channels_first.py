"""Run channels-first ops on a CPU, which has no kernels for them, by transposing around channels-last ones."""

from typing import Any

from dtx.ir import DType
from dtx.tf import protos

# For each op, what its inputs are: i an image, s the sizes of an image, - anything else. Then its result.
_ROLES = {
    op: roles
    for roles, ops in {
        "i>i": "MaxPool MaxPool3D AvgPool AvgPool3D DepthToSpace SpaceToDepth",
        "i->i": "Conv2D Conv3D DepthwiseConv2dNative",
        "s-i>i": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        "i-i>-": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        "si>i": "AvgPoolGrad AvgPool3DGrad",
        "iii>i": "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad MaxPool3DGradGrad",
        "iss>i": "MaxPoolV2",
        "iiiss>i": "MaxPoolGradV2 MaxPoolGradGradV2",
    }.items()
    for op in ops.split()
}
_CHANNELS_LAST = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}


def transpose_channels_first(graph: Any) -> bool:
    """Rewrite the graph and its functions in place. Nodes keep their names and results. True if any changed."""
    bodies = [
        (graph.node, False),
        *((function.node_def, True) for function in graph.library.function),
    ]
    changed = False
    for nodes, in_function in bodies:
        for node in [node for node in nodes if node.op in _ROLES and "data_format" in node.attr]:
            if node.attr["data_format"].s in _CHANNELS_LAST:
                _rewrite(node, nodes, in_function)
                changed = True
    return changed


def _rewrite(node: Any, nodes: Any, in_function: bool) -> None:
    first = node.attr["data_format"].s
    last = _CHANNELS_LAST[first]
    order = [first.index(letter) for letter in last]
    operands, result = _ROLES[node.op].split(">")
    element = protos.AttrValue(
        type=node.attr["T"].type if "T" in node.attr else DType.float32.value
    )
    int32 = protos.AttrValue(type=DType.int32.value)

    def add(suffix: str, op: str, inputs: list[str], output: str, **attrs: Any) -> str:
        added = nodes.add(
            name=f"{node.name}/{suffix}", op=op, input=inputs, device=node.device, attr=attrs
        )
        return f"{added.name}:{output}:0" if in_function else str(added.name)

    def transpose(suffix: str, image: str, permutation: list[int]) -> str:
        value = {
            "dtype": int32.type,
            "tensor_shape": {"dim": [{"size": len(order)}]},
            "int_val": permutation,
        }
        in_frame = (
            [] if in_function else ["^" + image.partition(":")[0]]
        )  # keeps the constant inside a TF1 loop
        constant = add(
            f"{suffix}/order",
            "Const",
            in_frame,
            "output",
            dtype=int32,
            value=protos.AttrValue(tensor=value),
        )
        return add(suffix, "Transpose", [image, constant], "y", T=element, Tperm=int32)

    inputs = list(node.input)
    for at, role in enumerate(operands):
        if role == "i":
            inputs[at] = transpose(f"last_{at}", inputs[at], order)
        elif role == "s":
            formats = {
                "src_format": protos.AttrValue(s=first),
                "dst_format": protos.AttrValue(s=last),
            }
            index = node.attr.get("Tshape", int32)
            inputs[at] = add(
                f"last_{at}", "DataFormatVecPermute", [inputs[at]], "y", T=index, **formats
            )

    attrs = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    attrs["data_format"] = protos.AttrValue(s=last)
    for name, width in (("strides", 1), ("dilations", 1), ("ksize", 1), ("explicit_paddings", 2)):
        if name in attrs and len(values := attrs[name].list.i) == width * len(order):
            attrs[name] = protos.AttrValue(
                list={"i": [values[dim * width + n] for dim in order for n in range(width)]}
            )
    output = add("channels_last", node.op, inputs, "output", **attrs)
    if result == "i":
        output = transpose("first", output, [last.index(letter) for letter in first])

    # Functions refer to a result by its name, which is "output" for Identity and for every op above.
    node.op = "Identity"
    node.input[:] = [output]
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    node.attr["T"].CopyFrom(element)
