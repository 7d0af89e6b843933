"""The functions that the devices' nodes call, as FunctionDefs."""

from collections.abc import Iterable
from typing import Any

from dtx.emit import Body, DeviceNode, Ref
from dtx.ir import Names
from dtx.tf.conventions import NO_INLINE
from dtx.tf.ops.catalog import core_op
from dtx.tf.ops.xla import MUST_COMPILE
from dtx.tf.serialize import FunctionName, write_node


class Library:
    def __init__(self, proto: Any) -> None:
        self._proto = proto
        self._written: set[str] = set()

    def attrs_of(self, node: DeviceNode, attrs: dict[str, Any], piece: str = "") -> dict[str, Any]:
        """With names in the place of its bodies, which are written if they are new.

        `piece` is the digest of the compiled piece that the node lies in, if it does.
        """
        if not node.bodies:
            return attrs
        piece = node.bodies[0].digest if node.is_compiled else piece

        def named(value: Any) -> Any:
            if isinstance(value, Body):
                return self._function(value, node, piece)
            return list(map(named, value)) if isinstance(value, list) else value

        # Unless XLA takes it, TensorFlow runs a loop or a branch fastest as Switch and Merge.
        manner = {
            "_xla_propagate_compile_time_consts" if piece else "_lower_using_switch_merge": True
        }
        return {key: named(value) for key, value in attrs.items()} | (
            {} if node.is_call else manner
        )

    def _function(self, body: Body, caller: DeviceNode, piece: str) -> FunctionName:
        # Pieces share no function. TensorFlow caches on a branch which of its operands must be constants, and that
        # answer would replace the one for the other branches of the next piece's Case.
        kind = "compiled" if caller.is_compiled else f"inner_{piece[:8]}" if piece else "shared"
        name = f"dtx_{kind}_{body.digest}"
        if name not in self._written:
            self._written.add(name)
            function = self._proto.function.add()
            function.signature.name, function.signature.is_stateful = name, body.is_stateful
            for key in filter(caller.attrs.__contains__, (MUST_COMPILE, NO_INLINE)):
                function.attr[key].b = True
            self._write(function, body, piece)
        return FunctionName(name)

    def _write(self, function: Any, body: Body, piece: str) -> None:
        names = {arg: f"arg_{at}" for at, arg in enumerate(body.args)}
        edges = {Ref(arg): name for arg, name in names.items()}
        for arg, name in names.items():
            function.signature.input_arg.add(name=name, type=arg.dtypes[0].value)
        taken = Names(names.values())
        for planned in body.nodes:
            node = planned.for_xla() if piece else planned
            name = names[planned] = taken.unique(
                node.name.partition("/")[2] if body.is_named else node.op
            )
            edges |= {
                Ref(planned, slot): f"{name}:{label}" for slot, label in enumerate(_labels(node))
            }
            inputs = [
                *(edges[ref] for ref in node.inputs),
                *(f"^{names[c]}" for c in dict.fromkeys(node.controls)),
            ]
            attrs = self.attrs_of(node, body.attrs_of(node), piece)
            write_node(function.node_def.add(), name, node.op, inputs, "", attrs)
        for at, ref in enumerate(body.results):
            function.signature.output_arg.add(name=f"result_{at}", type=ref.dtype.value)
            function.ret[f"result_{at}"] = edges[ref]
        for node in body.awaited:
            function.signature.control_output.append(names[node])
            function.control_ret[names[node]] = names[node]


def _labels(node: DeviceNode) -> Iterable[str]:
    """How a function refers to each of a node's results."""
    info = core_op(node.op)
    return (label for label, _ in info.results(info.defaults | node.attrs))
