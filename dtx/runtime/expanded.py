"""Load an expanded model onto local devices or onto a cluster."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dtx.output.folder import Folder
from dtx.runtime.cluster import Cluster
from dtx.runtime.gpus import local_gpus
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Session, session_config
from dtx.text import counted
from dtx.tf.channels_first import transpose_channels_first
from dtx.tf.graphs import all_nodes

_DEVICE = re.compile(r"(CPU|GPU):(\d+)$")
_OWNER = re.compile(r"device_(\d+)/")


Edit = Callable[[Any], object]  # changes a GraphDef


def linked_recipe(folder: Folder, allow_unsafe_ops: bool, edit: Edit | None = None) -> Recipe:
    """saved_model.pb."""
    return _pruned(_whole_recipe(folder), folder, allow_unsafe_ops, edit)


def device_files_recipe(folder: Folder, allow_unsafe_ops: bool, edit: Edit | None = None) -> Recipe:
    """host.pb and devices/*.pb, whose nodes have the names that they have in saved_model.pb."""
    return _pruned(
        replace(_whole_recipe(folder), graph=folder.device_graphs()), folder, allow_unsafe_ops, edit
    )


def _whole_recipe(folder: Folder) -> Recipe:
    names = [name + suffix for name in folder.signatures for suffix in ("", "_shards")]
    return Recipe.of_saved_model(folder.meta_graph(), folder.path, names)


def _pruned(recipe: Recipe, folder: Folder, allow_unsafe_ops: bool, edit: Edit | None) -> Recipe:
    if edit:
        edit(recipe.graph)
    handles = [
        variable.node(device)
        for variable in folder.variables.values()
        for device in variable.holders(folder.mesh)
    ]
    return recipe.pruned(allow_unsafe_ops, handles)


class Expanded(Session):
    where: str  # such as "4 logical CPU devices"
    notes: list[str]  # how what runs differs from the files


@contextlib.contextmanager
def open_expanded(
    folder: Folder, recipe: Recipe, cluster: Cluster | None = None, optimise: bool = False
) -> Iterator[Expanded]:
    """The recipe, which is edited to suit the devices at hand, loaded and started."""
    count = folder.mesh.devices
    gpus = None if cluster else local_gpus(folder)
    with Expanded(session_config(count, gpus, optimise), cluster) as session:
        if cluster:
            place, on_gpus = _cluster_placement(cluster, session.devices(), count, folder.on_gpus)
            session.where = f"{counted(count, 'device')} in {counted(len(cluster.tasks), 'worker')}"
        else:
            on_gpus = gpus is not None
            place = lambda kind, device: f"/job:localhost/replica:0/task:0/device:{kind}:{device}"  # noqa: E731
            session.where = str(gpus or counted(count, "logical CPU device"))
        if cluster:
            _keep_cpu_nodes_with_their_devices(recipe.graph)
        _place(recipe.graph, place, on_gpus)
        session.notes = []
        if folder.on_gpus and not on_gpus:
            session.notes.append(
                f"the model is placed on {counted(count, 'GPU')}, but ran on CPUs for lack of them"
            )
        if not on_gpus and transpose_channels_first(recipe.graph):
            session.notes.append(
                "channels-first ops have no CPU kernels, so they ran through transposes"
            )
        session.load(recipe)
        yield session


def _cluster_placement(
    cluster: Cluster, available: list[str], count: int, wants_gpus: bool
) -> tuple[Callable[[str, int], str], bool]:
    """Each worker takes a run of neighbouring devices. With too few of its own, some share one."""
    owned = {
        (task, kind): sorted(
            name for name in available if name.startswith(f"{task.device}/device:{kind}:")
        )
        for task in cluster.tasks
        for kind in ("CPU", "GPU")
    }

    def place(kind: str, device: int) -> str:
        devices = owned[cluster.tasks[device * len(cluster.tasks) // count], kind]
        return devices[device % len(devices)]

    return place, wants_gpus and all(owned.values())


def _keep_cpu_nodes_with_their_devices(graph: Any) -> None:
    """A plan for GPUs puts some of each device's nodes on CPU:0, such as the one that reads its blocks from the
    checkpoint. On a cluster that must be a CPU of the device's own worker.
    """
    for node in graph.node:
        if node.device.endswith("CPU:0") and (owner := _OWNER.match(node.name)):
            node.device = f"/device:CPU:{owner[1]}"


def _place(graph: Any, place: Callable[[str, int], str], on_gpus: bool) -> None:
    def moved(device: str) -> str:
        found = _DEVICE.search(device)
        return place(found[1] if on_gpus else "CPU", int(found[2])) if found else place("CPU", 0)

    for node in graph.node:
        node.device = node.device or "CPU:0"
    for node in all_nodes(graph):
        if node.device:
            node.device = moved(node.device)
        for end in filter(node.attr.__contains__, ("send_device", "recv_device")):
            node.attr[end].s = moved(node.attr[end].s.decode()).encode()
