"""Find the first tensor at which an expanded model leaves the original.

TensorFlow cannot fetch from inside the original's functions, so the model is expanded again for one
device. That graph names its tensors as the sharded one does. Of a compiled piece, only the results can be seen.
"""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from dtx.emit.nodes import LOCAL_SHAPES
from dtx.errors import DtxError
from dtx.lowering.outlining.outliner import CALLS
from dtx.output.folder import Folder, NamedSignature
from dtx.output.writing import fill_folder, fitting_plan
from dtx.planning.request import Request
from dtx.planning.scheduling import Topology
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Rejected, Session
from dtx.tf.ops.catalog import core_op
from dtx.validation.comparison import Difference
from dtx.validation.noise import is_noise, jitter_inputs, jitter_weights
from dtx.validation.random_ops import repeat_expanded
from dtx.validation.trials import Trial

_TENSORS_PER_STEP = 128  # bounds the memory that fetched activations take


def first_divergence(
    folder: Folder, recipe: Recipe, model: Path, trial: Trial, call: int
) -> tuple[str, Difference] | None:
    """The first tensor of the report that differs in this call; None if the search finds none."""
    signature, source = trial.signature, folder.source
    shapes = {
        key: given.shape for key, given in signature.inputs.items() if given.shape is not None
    }
    samples = {key: signature.inputs[key].sample_shape or [] for key in shapes}
    request = Request(
        model, "whole=1", None, [signature.name], shapes, samples, source.fetch, source.tags
    )
    needs_xla = any(has(tensor.op, Trait.DRAWS_FROM_SEED) for tensor in signature.tensors.values())
    with tempfile.TemporaryDirectory(prefix="dtx-") as scratch:
        try:
            fill_folder(
                fitting_plan(request, Topology(compile="auto" if needs_xla else "off")),
                Path(scratch),
            )
            whole = Folder(Path(scratch))
            reference = linked_recipe(whole, True, repeat_expanded)
            for each in (reference, recipe):
                _return_inner_tensors(each.graph)
            # The same ops have already run in the original.
            with (
                open_expanded(whole, reference) as truth,
                open_expanded(folder, recipe) as sharded,
            ):
                return _search(folder, sharded, whole, truth, trial, call)
        except (DtxError, Rejected):
            return None


def _search(
    folder: Folder, sharded: Session, whole: Folder, truth: Session, trial: Trial, call: int
) -> tuple[str, Difference] | None:
    tensors, unsharded = trial.signature.tensors, whole.signatures[trial.signature.name]
    blocks, wholes = (
        _locate(sharded.recipe.graph, trial.signature),
        _locate(truth.recipe.graph, unsharded),
    )
    names = [name for name in tensors if name in blocks and name in wholes]
    for start in range(0, len(names), _TENSORS_PER_STEP):
        batch = names[start : start + _TENSORS_PER_STEP]
        calls, wanted = trial.inputs[: call + 1], [wholes[name][0] for name in batch]
        want = _fetch(truth, trial, calls, wanted)
        got = _fetch(
            sharded, trial, calls, [edge for name in batch for edge in blocks[name].values()]
        )
        jittered: Arrays = {}
        for name, tensor in zip(batch, wanted, strict=True):
            layout, expected = tensors[name].layout, trial.expect(tensors[name], want[tensor])
            held = {device: got[edge] for device, edge in blocks[name].items()}
            if (difference := expected.blocks(held, layout, folder.mesh)).passed:
                continue
            if (
                not jittered
            ):  # Some tensors, such as the mean of centred values, are nothing but rounding.
                jitter_weights(
                    truth, {variable.node(0): variable for variable in whole.variables.values()}
                )
                jittered = _fetch(truth, trial, jitter_inputs(trial.signature, calls), wanted)
                truth.restore()
            if not is_noise(difference, expected.whole(jittered[tensor]).error):
                return name, difference
    return None


def _return_inner_tensors(graph: Any) -> None:
    """Have each shared function return all the model's tensors that it makes, so that they can be fetched."""
    library = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def added_to(name: str) -> list[tuple[bytes, int]]:
        function, added = library[name], list[tuple[bytes, int]]()
        for node in (node for node in function.node_def if "_tensors" in node.attr):
            info = core_op(node.op)
            for (label, dtype), tensor in zip(
                info.results(info.attrs_of(node)), node.attr["_tensors"].list.s, strict=True
            ):
                result = function.signature.output_arg.add(
                    name=f"inner_{len(added)}", type=dtype.value
                )
                function.ret[result.name] = f"{node.name}:{label}"
                added.append((tensor, dtype.value))
        return added

    for call in (
        node for node in graph.node if node.name.split("/")[1:2] == [CALLS] and "f" in node.attr
    ):
        types, tensors = call.attr["Tout"].list.type, call.attr["_tensors"].list.s
        tensors.extend([b""] * (len(types) - len(tensors)))
        call.attr.pop(LOCAL_SHAPES, None)
        for tensor, dtype in added_to(call.attr["f"].func.name):
            tensors.append(tensor)
            types.append(dtype)


def _locate(graph: Any, signature: NamedSignature) -> dict[str, dict[int, str]]:
    """For each tensor that can be compared, the graph's name for its block on each device."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for node in graph.node:
        device, _, rest = node.name.removeprefix("device_").partition("/")
        is_own = rest.removeprefix(f"{CALLS}/").startswith(signature.scope.rstrip("/") + "/")
        if "_tensors" in node.attr and device.isdigit() and is_own:
            for slot, name in enumerate(label.decode() for label in node.attr["_tensors"].list.s):
                tensor = signature.tensors.get(name)
                if (
                    tensor
                    and tensor.splits is not None
                    and tensor.is_comparable
                    and not (tensor.pending or tensor.in_control_flow)
                ):
                    found[name][int(device)] = f"{node.name}:{slot}"
    return found


def _fetch(session: Session, trial: Trial, calls: list[Arrays], tensors: list[str]) -> Arrays:
    """The tensors in the last of the calls. Variables that the calls update are put back."""
    names = [trial.signature.name]
    if not trial.variables:
        return session.fetch(names, calls[-1], tensors)
    for inputs in calls[:-1]:
        session.call(names, inputs)
    fetched = session.fetch(names, calls[-1], tensors)
    session.restore()
    return fetched
