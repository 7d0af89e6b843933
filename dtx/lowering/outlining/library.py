"""Writes the functions that the devices' nodes call into a FunctionDefLibrary."""

from typing import Any

from dtx.emit import Body, DeviceNode, Ref
from dtx.ir import Names
from dtx.tf.conventions import MAY_LOWER, NO_INLINE
from dtx.tf.function_defs import Edge, add_arguments, add_results, argument_name, result_names
from dtx.tf.ops.catalog import core_op
from dtx.tf.ops.xla import MUST_COMPILE
from dtx.tf.serialize import FunctionName, write_node


class Library:
    """Writes each Body once, as a FunctionDef that is named after its digest.

    In the methods, `compiled_piece` is the digest of the compiled function in which a node or a
    body lies, at any depth. It is empty outside compiled code.
    """

    def __init__(self, proto: Any) -> None:
        self._proto = proto
        self._written: set[str] = set()

    def serialisable_attrs(
        self, node: DeviceNode, attrs: dict[str, Any], compiled_piece: str = ""
    ) -> dict[str, Any]:
        """Returns a node's attributes with a name for each Body, and writes the new bodies."""
        if not node.bodies:
            return attrs
        if node.is_compiled:
            compiled_piece = node.bodies[0].digest

        def with_names(value: Any) -> Any:
            if isinstance(value, Body):
                return self._function_for(value, node, compiled_piece)
            if isinstance(value, list):
                return [with_names(item) for item in value]
            return value

        result = {key: with_names(value) for key, value in attrs.items()}
        if node.is_while_or_case:
            if compiled_piece:
                result["_xla_propagate_compile_time_consts"] = True
            else:
                # Without XLA, TensorFlow runs a loop or a branch fastest as Switch and Merge.
                result[MAY_LOWER] = True
        return result

    def _function_for(self, body: Body, caller: DeviceNode, compiled_piece: str) -> FunctionName:
        if caller.is_compiled:
            kind = "compiled"
        elif compiled_piece:
            # Compiled pieces share no inner function. TensorFlow caches, on a branch, which of its
            # operands must be constants. That answer would override the one for the other branches
            # of the next piece's Case.
            kind = f"inner_{compiled_piece[:8]}"
        else:
            kind = "shared"
        name = f"dtx_{kind}_{body.digest}"

        if name not in self._written:
            self._written.add(name)
            function = self._proto.function.add()
            function.signature.name = name
            function.signature.is_stateful = body.is_stateful
            for key in (MUST_COMPILE, NO_INLINE):
                if key in caller.attrs:
                    function.attr[key].b = True
            self._write_body(function, body, compiled_piece)
        return FunctionName(name)

    def _write_body(self, function: Any, body: Body, compiled_piece: str) -> None:
        add_arguments(function, [arg.dtypes[0] for arg in body.args])
        node_names = {arg: argument_name(position) for position, arg in enumerate(body.args)}
        tensor_names = {Ref(arg): name for arg, name in node_names.items()}
        names = Names(taken=node_names.values())

        arguments = set(tensor_names)
        copies: dict[Ref, str] = {}

        def copy_of(ref: Ref) -> str:
            """A copy of an argument, which unlike the argument is on the device of the call.

            Once Grappler has inlined the call, an argument that came from another call is on
            CPU:0. A loop or a branch would follow it there with its Switch nodes.
            """
            if ref not in copies:
                name = names.unique("argument")
                inputs = [tensor_names[ref]]
                write_node(function.node_def.add(), name, "Identity", inputs, "", {"T": ref.dtype})
                copies[ref] = f"{name}:output:0"
            return copies[ref]

        for original in body.nodes:
            node = original.for_xla() if compiled_piece else original
            _, _, name_on_device = node.name.partition("/")
            name = names.unique(name_on_device if body.keeps_names else node.op)
            node_names[original] = name
            for slot, result in enumerate(result_names(name, core_op(node.op), node.attrs)):
                tensor_names[Ref(original, slot)] = result

            is_lowered = node.is_while_or_case and not compiled_piece
            inputs = [
                copy_of(ref) if is_lowered and ref in arguments else tensor_names[ref]
                for ref in node.inputs
            ]
            inputs += [f"^{node_names[control]}" for control in dict.fromkeys(node.controls)]
            attrs = self.serialisable_attrs(node, body.attrs_of(node), compiled_piece)
            write_node(function.node_def.add(), name, node.op, inputs, "", attrs)

        add_results(function, [Edge(ref.dtype, tensor_names[ref]) for ref in body.results])
        for node in body.control_results:
            name = node_names[node]
            function.signature.control_output.append(name)
            function.control_ret[name] = name
