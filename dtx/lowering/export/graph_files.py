"""Writes the linked graph as a SavedModel, and the same nodes as one GraphDef for each device."""

from collections.abc import Mapping
from typing import Any

from dtx.emit import HOST, DeviceNode, Ref, device_prefix
from dtx.ir import DType, Model
from dtx.lowering.device_graphs.signatures import Endpoint, EntryPoint
from dtx.lowering.linking import Linked
from dtx.lowering.outlining.library import Library
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.tf import protos
from dtx.tf.conventions import INIT_SIGNATURE
from dtx.tf.graphs import all_nodes, functions_of
from dtx.tf.ops.catalog import strip_default_attrs
from dtx.tf.serialize import write_node, write_shape
from dtx.tf.signatures import SignatureTensor, write_entry

# The value of SaverDef.V2.
_CHECKPOINT_V2 = 2
# Send and Recv need full device names.
_LOCAL_TASK = "/job:localhost/replica:0/task:0"


def saved_model(linked: Linked, model: Model, assigner: DeviceAssigner) -> Any:
    """Builds a SavedModel with placed variables, a restore op and no variable collections.

    That is the only form for which `tf.saved_model.load` leaves each variable on its device.
    """
    saved = protos.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add()
    meta_graph.meta_info_def.tags.append("serve")
    meta_graph.meta_info_def.stripped_default_attrs = True
    _write_graph(meta_graph.graph_def, linked, model, assigner)

    for name, signature in linked.signatures.items():
        _write_signature(meta_graph.signature_def[name], signature)
    if linked.initializer:
        init_signature = meta_graph.signature_def[INIT_SIGNATURE]
        init_signature.outputs[INIT_SIGNATURE].name = linked.initializer.name
    for filename, ref in linked.assets:
        meta_graph.asset_file_def.add(filename=filename).tensor_info.name = ref.name

    saver_def = meta_graph.saver_def
    saver_def.filename_tensor_name = linked.saver.filename.name
    saver_def.save_tensor_name = linked.saver.save.name
    saver_def.restore_op_name = linked.saver.restore.name
    saver_def.version = _CHECKPOINT_V2
    return saved


def _write_graph(graph: Any, linked: Linked, model: Model, assigner: DeviceAssigner) -> None:
    graph.versions.producer = model.producer
    for function in model.library:
        graph.library.function.add().ParseFromString(function)
    library = Library(graph.library)
    for node in linked.nodes:
        inputs = [_input_name(ref) for ref in node.inputs]
        inputs += [f"^{control.name}" for control in dict.fromkeys(node.controls)]
        attrs = library.serialisable_attrs(node, node.attrs)
        write_node(graph.node.add(), node.name, node.op, inputs, assigner.of(node), attrs)
    strip_default_attrs(all_nodes(graph))


def _input_name(ref: Ref) -> str:
    """How a GraphDef names a tensor as an input. A node's first result needs no suffix."""
    return ref.node.name if ref.slot == 0 else ref.name


def _write_signature(definition: Any, signature: EntryPoint) -> None:
    """Copies the original SignatureDef, and points it at the tensors of the linked graph.

    That keeps its method, its default values, and its sparse and ragged entries.
    """
    definition.ParseFromString(signature.definition)
    if signature.returns_blocks:
        definition.outputs.clear()
        for key in signature.outputs:
            definition.outputs.get_or_create(key)
    _write_tensor_infos(definition.inputs, signature.inputs)
    _write_tensor_infos(definition.outputs, signature.outputs)


def _write_tensor_infos(infos: Any, endpoints: Mapping[str, Endpoint]) -> None:
    entries = {
        key: SignatureTensor(ref.name, ref.dtype.value, shape)
        for key, (ref, shape) in endpoints.items()
    }
    for key in list(infos):
        write_entry(infos[key], key, entries)


class DeviceFiles:
    """Partitions the linked graph into `graphs`, a GraphDef for each device and for the host.

    Each edge between devices becomes a Send and a Recv.
    """

    def __init__(self, linked: Linked, graph: Any, assigner: DeviceAssigner, devices: int) -> None:
        """`graph` is the GraphDef that `saved_model` wrote for `linked`."""
        self.graphs = {
            device: protos.GraphDef(versions=graph.versions) for device in (HOST, *range(devices))
        }
        self._assigner = assigner
        # The name of the Recv for each tensor's name and receiving device.
        self._recv_names: dict[tuple[str, int], str] = {}
        for node, node_def in zip(linked.nodes, graph.node, strict=True):
            self._add_copy(node, node_def)

        library = {function.signature.name: function for function in graph.library.function}
        if library:
            for device_graph in self.graphs.values():
                called = sorted(functions_of(device_graph.node, library))
                device_graph.library.function.extend(library[name] for name in called)

    def _add_copy(self, node: DeviceNode, node_def: Any) -> None:
        device = node.device
        copy = self.graphs[device].node.add()
        copy.CopyFrom(node_def)
        if any(source.device != device for source in node.sources):
            controls = [
                self._control_input(control, device) for control in dict.fromkeys(node.controls)
            ]
            operands = [self._data_input(ref, device) for ref in node.inputs]
            copy.input[:] = [*operands, *controls]

    def _data_input(self, ref: Ref, device: int) -> str:
        """The input by which a node on this device takes a tensor."""
        if ref.device == device:
            return _input_name(ref)
        return self._transfer(ref.node, _input_name(ref), ref.dtype, device)

    def _control_input(self, node: DeviceNode, device: int) -> str:
        """The input by which a node on this device waits for another node.

        Between devices, a control edge travels as an empty tensor.
        """
        if node.device == device:
            return f"^{node.name}"
        signal = f"{node.name}/signal_to_{device_prefix(device)}"
        if (signal, device) not in self._recv_names:
            const = self.graphs[node.device].node.add()
            attrs = {"dtype": DType.float32}
            write_node(const, signal, "Const", [f"^{node.name}"], self._assigner.of(node), attrs)
            const.attr["value"].tensor.dtype = DType.float32.value
            write_shape(const.attr["value"].tensor.tensor_shape, (0,))
        return f"^{self._transfer(node, signal, DType.float32, device)}"

    def _transfer(self, producer: DeviceNode, tensor: str, dtype: DType, device: int) -> str:
        """Sends a tensor to a device, unless that has been done. Returns the name of its Recv."""
        if (tensor, device) in self._recv_names:
            return self._recv_names[tensor, device]
        key = f"transfer_{len(self._recv_names)}"
        send_device = self._assigner.of(producer)
        recv_device = self._assigner.of_tensor(device, dtype)
        rendezvous = {
            "send_device": f"{_LOCAL_TASK}{send_device}",
            "send_device_incarnation": 1,
            "recv_device": f"{_LOCAL_TASK}{recv_device}",
            "tensor_name": key,
        }

        send = self.graphs[producer.device].node.add()
        send_name = f"{device_prefix(producer.device)}/send/{key}"
        write_node(send, send_name, "Send", [tensor], send_device, rendezvous | {"T": dtype})

        # In a loop or a branch, the device must wait for the tensor only when that scope runs.
        pivot = producer.scope.pivots.get(device)
        controls = [f"^{pivot.name}"] if pivot else []
        recv = self.graphs[device].node.add()
        recv_name = f"{device_prefix(device)}/receive/{key}"
        recv_attrs = rendezvous | {"tensor_type": dtype}
        write_node(recv, recv_name, "Recv", controls, recv_device, recv_attrs)
        self._recv_names[tensor, device] = recv_name
        return recv_name
