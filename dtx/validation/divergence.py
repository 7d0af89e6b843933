"""Finds the first intermediate tensor at which an expanded model differs from the original.

TensorFlow cannot fetch tensors from inside the original's functions. So the model is expanded again
for a single device, and that *reference* graph names its tensors as the sharded one does. Of a
compiled piece, only the results can be seen.
"""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from dtx.emit.nodes import LOCAL_SHAPES, TENSOR_NAMES
from dtx.errors import DtxError
from dtx.lowering.outlining.outliner import CALLS
from dtx.output.folder import NamedSignature, OutputFolder
from dtx.output.writing import fill_folder, fitting_plan
from dtx.planning.request import Request
from dtx.planning.scheduling import Topology
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Session
from dtx.runtime.tf_errors import Rejected
from dtx.tf.ops.catalog import core_op
from dtx.validation.comparison import Difference
from dtx.validation.noise import is_noise, jitter_inputs, jitter_weights
from dtx.validation.random_ops import make_expanded_stateless
from dtx.validation.trials import Trial

_TENSORS_PER_STEP = 128  # bounds the memory that fetched activations take


class _Loaded(NamedTuple):
    folder: OutputFolder
    session: Session


def first_divergence(
    folder: OutputFolder, recipe: Recipe, model: Path, trial: Trial, call: int
) -> tuple[str, Difference] | None:
    """The name of the first tensor of the report that differs in this call, and its difference.

    Returns None if no such tensor is found, or if the search itself fails.
    """
    with tempfile.TemporaryDirectory(prefix="dtx-") as scratch:
        try:
            reference = _expand_for_one_device(folder, model, trial.signature, Path(scratch))
            # Unsafe ops are allowed, since the same ops have already run in the original.
            reference_recipe = linked_recipe(
                reference, allow_unsafe_ops=True, edit=make_expanded_stateless
            )
            _expose_inner_tensors(reference_recipe.graph)
            _expose_inner_tensors(recipe.graph)
            with (
                open_expanded(reference, reference_recipe) as reference_session,
                open_expanded(folder, recipe) as sharded_session,
            ):
                sharded = _Loaded(folder, sharded_session)
                return _search(sharded, _Loaded(reference, reference_session), trial, call)
        except (DtxError, Rejected):
            return None


def _expand_for_one_device(
    folder: OutputFolder, model: Path, signature: NamedSignature, out: Path
) -> OutputFolder:
    shapes = {key: each.shape for key, each in signature.inputs.items() if each.shape is not None}
    request = Request(
        model,
        mesh="single=1",
        signatures=[signature.name],
        shapes=shapes,
        samples={key: signature.inputs[key].sample_shape or [] for key in shapes},
        fetch=folder.source.fetch,
        tags=folder.source.tags,
    )
    # Compiling hides tensors, but from one seed XLA gives other numbers than TensorFlow does.
    needs_xla = any(has(tensor.op, Trait.DRAWS_FROM_SEED) for tensor in signature.tensors.values())
    topology = Topology(compile="auto" if needs_xla else "off")
    fill_folder(fitting_plan(request, topology), out)
    return OutputFolder(out)


def _search(
    sharded: _Loaded, reference: _Loaded, trial: Trial, call: int
) -> tuple[str, Difference] | None:
    """Compare the tensors in the order of the report, fetching a batch of them at a time."""
    tensors = trial.signature.tensors
    reference_signature = reference.folder.signatures[trial.signature.name]
    sharded_blocks = _locate_blocks(sharded.session.recipe.graph, trial.signature)
    reference_blocks = _locate_blocks(reference.session.recipe.graph, reference_signature)
    names = [name for name in tensors if name in sharded_blocks and name in reference_blocks]
    calls = trial.inputs[: call + 1]

    for start in range(0, len(names), _TENSORS_PER_STEP):
        batch = names[start : start + _TENSORS_PER_STEP]
        reference_fetches = [reference_blocks[name][0] for name in batch]
        sharded_fetches = [block for name in batch for block in sharded_blocks[name].values()]
        expected = _fetch(reference.session, trial, calls, reference_fetches)
        actual = _fetch(sharded.session, trial, calls, sharded_fetches)
        jittered: Arrays | None = None
        for name, fetch in zip(batch, reference_fetches, strict=True):
            expectation = trial.expect(tensors[name], expected[fetch])
            blocks = {device: actual[block] for device, block in sharded_blocks[name].items()}
            layout = tensors[name].layout
            difference = expectation.compare_blocks(blocks, layout, sharded.folder.mesh)
            if difference.passed:
                continue
            # Some tensors, such as the mean of centred values, are nothing but rounding noise.
            if jittered is None:
                jittered = _fetch_jittered(reference, trial, calls, reference_fetches)
            noise = expectation.compare(jittered[fetch]).error
            if not is_noise(difference, noise):
                return name, difference
    return None


def _expose_inner_tensors(graph: Any) -> None:
    """Make each outlined function return all the model's tensors in it, so they can be fetched."""
    library = {function.signature.name: function for function in graph.library.function}

    @functools.cache  # Several calls may share a function, which must be extended only once.
    def added_results(function_name: str) -> list[tuple[bytes, int]]:
        return _add_inner_results(library[function_name])

    for node in graph.node:
        is_outlined_call = node.name.split("/")[1:2] == [CALLS] and "f" in node.attr
        if not is_outlined_call:
            continue
        dtypes = node.attr["Tout"].list.type
        names = node.attr[TENSOR_NAMES].list.s
        names.extend([b""] * (len(dtypes) - len(names)))
        node.attr.pop(LOCAL_SHAPES, None)
        for name, dtype in added_results(node.attr["f"].func.name):
            names.append(name)
            dtypes.append(dtype)


def _add_inner_results(function: Any) -> list[tuple[bytes, int]]:
    """Add the model's tensors to a FunctionDef's results. Returns the name and dtype of each."""
    added: list[tuple[bytes, int]] = []
    for node in function.node_def:
        if TENSOR_NAMES not in node.attr:
            continue
        op = core_op(node.op)
        results = op.results(op.attrs_of(node))
        for (slot, dtype), name in zip(results, node.attr[TENSOR_NAMES].list.s, strict=True):
            output = function.signature.output_arg.add(name=f"inner_{len(added)}", type=dtype.value)
            function.ret[output.name] = f"{node.name}:{slot}"
            added.append((name, dtype.value))
    return added


def _locate_blocks(graph: Any, signature: NamedSignature) -> dict[str, dict[int, str]]:
    """For each tensor that can be compared, the graph's name for its block on each device."""
    comparable = {
        name
        for name, tensor in signature.tensors.items()
        if tensor.splits is not None
        and tensor.is_comparable
        and not tensor.pending
        and not tensor.in_control_flow
    }
    scope = signature.scope.rstrip("/") + "/"
    blocks: dict[str, dict[int, str]] = defaultdict(dict)
    for node in graph.node:
        device, _, local_name = node.name.removeprefix("device_").partition("/")
        is_in_signature = local_name.removeprefix(f"{CALLS}/").startswith(scope)
        if TENSOR_NAMES not in node.attr or not device.isdigit() or not is_in_signature:
            continue
        for slot, encoded_name in enumerate(node.attr[TENSOR_NAMES].list.s):
            name = encoded_name.decode()
            if name in comparable:
                blocks[name][int(device)] = f"{node.name}:{slot}"
    return blocks


def _fetch(session: Session, trial: Trial, calls: list[Arrays], tensors: list[str]) -> Arrays:
    """The tensors in the last of these calls. Variables that the calls update are restored."""
    signatures = [trial.signature.name]
    if not trial.variables:
        return session.fetch(signatures, calls[-1], tensors)
    for inputs in calls[:-1]:
        session.call(signatures, inputs)
    fetched = session.fetch(signatures, calls[-1], tensors)
    session.restore()
    return fetched


def _fetch_jittered(
    reference: _Loaded, trial: Trial, calls: list[Arrays], tensors: list[str]
) -> Arrays:
    """Like `_fetch`, but with the inputs and weights moved by one rounding step."""
    variables = {variable.node(0): variable for variable in reference.folder.variables.values()}
    jitter_weights(reference.session, variables)
    fetched = _fetch(reference.session, trial, jitter_inputs(trial.signature, calls), tensors)
    reference.session.restore()
    return fetched
