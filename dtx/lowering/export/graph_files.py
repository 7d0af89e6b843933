"""The linked SavedModel, and the same nodes as one GraphDef for each device."""

from typing import Any

from dtx.emit import HOST, DeviceNode, Ref, device_prefix
from dtx.ir import DType, Model
from dtx.lowering.linking import EntryPoint, Linked
from dtx.lowering.outlining.library import Library
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.tf import protos
from dtx.tf.conventions import INIT_SIGNATURE
from dtx.tf.graphs import all_nodes, functions_of
from dtx.tf.ops.catalog import strip_default_attrs
from dtx.tf.serialize import write_node, write_shape
from dtx.tf.signatures import Entry, write_entry

_CHECKPOINT_V2 = 2


def _edge(ref: Ref) -> str:
    return ref.name if ref.slot else ref.node.name


def saved_model(linked: Linked, model: Model, placement: DeviceAssigner) -> Any:
    """A MetaGraph with placed variables, a restore op and no variable collections.

    That is the one form for which `tf.saved_model.load` leaves each variable on its device.
    """
    saved = protos.SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add()
    meta_graph.meta_info_def.tags.append("serve")
    meta_graph.meta_info_def.stripped_default_attrs = True
    graph, library = meta_graph.graph_def, Library(meta_graph.graph_def.library)
    graph.versions.producer = model.producer
    for function in model.library:
        graph.library.function.add().ParseFromString(function)
    for node in linked.nodes:
        edges = [
            *map(_edge, node.inputs),
            *(f"^{control.name}" for control in dict.fromkeys(node.controls)),
        ]
        write_node(
            graph.node.add(),
            node.name,
            node.op,
            edges,
            placement.of(node),
            library.attrs_of(node, node.attrs),
        )
    strip_default_attrs(all_nodes(graph))
    for name, signature in linked.signatures.items():
        _write_signature(meta_graph.signature_def[name], signature)
    saver = meta_graph.saver_def
    saver.filename_tensor_name, saver.save_tensor_name = (
        linked.saver.filename.name,
        linked.saver.save.name,
    )
    saver.restore_op_name, saver.version = linked.saver.restore.name, _CHECKPOINT_V2
    if linked.initializer:
        meta_graph.signature_def[INIT_SIGNATURE].outputs[
            INIT_SIGNATURE
        ].name = linked.initializer.name
    for filename, ref in linked.assets:
        meta_graph.asset_file_def.add(filename=filename).tensor_info.name = ref.name
    return saved


def _write_signature(definition: Any, signature: EntryPoint) -> None:
    """The original's, with its method, its defaults and its sparse and ragged entries, on the new graph's tensors."""
    definition.ParseFromString(signature.definition)
    if signature.returns_blocks:
        definition.outputs.clear()
        for key in signature.outputs:
            definition.outputs.get_or_create(key)
    for infos, endpoints in (
        (definition.inputs, signature.inputs),
        (definition.outputs, signature.outputs),
    ):
        entries = {
            key: Entry(ref.name, ref.dtype.value, shape) for key, (ref, shape) in endpoints.items()
        }
        for key in list(infos):
            write_entry(infos[key], key, entries)


class DeviceFiles:
    """Splits the linked graph, putting a Send and a Recv in the place of each edge that crosses."""

    def __init__(self, linked: Linked, graph: Any, placement: DeviceAssigner, devices: int) -> None:
        self.graphs = {
            device: protos.GraphDef(versions=graph.versions) for device in (HOST, *range(devices))
        }
        self._placement = placement
        self._received: dict[tuple[str, int], str] = {}
        for node, proto in zip(linked.nodes, graph.node, strict=True):
            copy = self.graphs[node.device].node.add()
            copy.CopyFrom(proto)
            if any(
                other.device != node.device
                for other in (*(ref.node for ref in node.inputs), *node.controls)
            ):
                controls = [
                    f"^{self._signal(control, node.device)}"
                    for control in dict.fromkeys(node.controls)
                ]
                copy.input[:] = [
                    *(self._tensor(ref, node.device) for ref in node.inputs),
                    *controls,
                ]
        library = {function.signature.name: function for function in graph.library.function}
        for own in self.graphs.values() if library else ():
            own.library.function.extend(
                library[name] for name in sorted(functions_of(own.node, library))
            )

    def _tensor(self, ref: Ref, device: int) -> str:
        return (
            _edge(ref)
            if ref.device == device
            else self._cross(ref.node, _edge(ref), ref.dtype, device)
        )

    def _signal(self, node: DeviceNode, device: int) -> str:
        """A control edge crosses as an empty tensor."""
        if node.device == device:
            return node.name
        name = f"{node.name}/signal_to_{device_prefix(device)}"
        if (name, device) not in self._received:
            proto = self.graphs[node.device].node.add()
            write_node(
                proto,
                name,
                "Const",
                [f"^{node.name}"],
                self._placement.of(node),
                {"dtype": DType.float32},
            )
            proto.attr["value"].tensor.dtype = DType.float32.value
            write_shape(proto.attr["value"].tensor.tensor_shape, (0,))
        return self._cross(node, name, DType.float32, device)

    def _cross(self, node: DeviceNode, edge: str, dtype: DType, device: int) -> str:
        if (edge, device) not in self._received:
            key = f"transfer_{len(self._received)}"
            sender, receiver = self._placement.of(node), self._placement.of_tensor(device, dtype)
            ends = {
                "send_device": f"/job:localhost/replica:0/task:0{sender}",
                "send_device_incarnation": 1,
            }
            ends |= {
                "recv_device": f"/job:localhost/replica:0/task:0{receiver}",
                "tensor_name": key,
            }
            write_node(
                self.graphs[node.device].node.add(),
                f"{device_prefix(node.device)}/send/{key}",
                "Send",
                [edge],
                sender,
                ends | {"T": dtype},
            )
            pivot = node.scope.pivots.get(device)  # In a loop or a branch, wait only when it runs.
            name = self._received[edge, device] = f"{device_prefix(device)}/receive/{key}"
            controls = [f"^{pivot.name}"] if pivot else []
            write_node(
                self.graphs[device].node.add(),
                name,
                "Recv",
                controls,
                receiver,
                ends | {"tensor_type": dtype},
            )
        return self._received[edge, device]
