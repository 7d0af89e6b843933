"""The samples and assumptions that one real call bears out."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dtx import bounds
from dtx.analysis.analysis import Analysis, match_sizes
from dtx.errors import InputError
from dtx.observation.tallies import Tallies, add_tallies
from dtx.output.folder import Folder
from dtx.output.writing import fill_folder
from dtx.passes.pipeline import analyze_model
from dtx.planning.cost.assumptions import in_signature
from dtx.planning.plan import make_plan
from dtx.planning.request import Request
from dtx.runtime.arrays import Arrays
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.inputs import InputFile
from dtx.runtime.session import Rejected
from dtx.sharding import Mesh
from dtx.spec import Amount, Assumption, Runs, Sizes, Spec


@dataclass(frozen=True)
class Observed:
    spec: Spec  # the one that was given, with `samples` and `assume`
    skipped: list[str]  # the signatures that the inputs do not fit


def observe(
    request: Request,
    analysis: Analysis,
    given: Spec,
    path: Path,
    allow_unsafe_ops: bool,
    progress: Callable[[str], None],
) -> Observed:
    """TensorFlow cannot look into a compiled function, so the model is expanded for one device, with tallies."""
    file, model, whole = (
        InputFile(path),
        request.load(),
        Spec(mesh=Mesh({"whole": 1}), shapes=given.shapes),
    )
    pairs = zip(model.functions, analysis.model.functions, strict=True)
    tallies = {
        fresh.name: add_tallies(model, fresh, analysis.derivations[known]) for fresh, known in pairs
    }
    samples, seen = dict[str, Sizes](), dict[str, dict[str, Amount]]()
    with tempfile.TemporaryDirectory(prefix="dtx-") as scratch:
        fill_folder(make_plan(analyze_model(model, whole), whole), Path(scratch), progress)
        folder = Folder(Path(scratch))
        calls = _calls(file, folder)
        with open_expanded(folder, linked_recipe(folder, allow_unsafe_ops)) as session:
            for name, inputs in calls.items():
                progress(f"Running {name}")
                try:
                    session.call([name], inputs)
                except Rejected as error:
                    raise InputError(f"{name} fails on the inputs in {path}: {error}") from error
                nodes = {
                    key: each.node(0)
                    for key, each in folder.variables.items()
                    if key in tallies[name].names
                }
                sums = session.read(nodes.values())
                seen[name] = dict(
                    _amounts(
                        tallies[name], {key: sums[node].tolist() for key, node in nodes.items()}
                    )
                )
                shapes = {key: each.shape for key, each in folder.signatures[name].inputs.items()}
                dynamic = (key for key, shape in shapes.items() if shape is None or None in shape)
                samples |= {key: Sizes(key, inputs[key].shape, 0) for key in dynamic}
    fitting = (each for each in samples.values() if _fits_all(each, analysis, given))
    flagged = {value.name for value in match_sizes(given.samples, analysis.model, given, [])}
    spec = replace(
        given,
        samples=(*(each for each in fitting if each.key not in flagged), *given.samples),
        assume=tuple(Assumption(key, value, 0) for key, value in _keyed(seen, analysis).items()),
    )
    return Observed(spec, [name for name in folder.signatures if name not in calls])


def _calls(file: InputFile, folder: Folder) -> dict[str, Arrays]:
    """The inputs of each signature that the file fits."""
    file.refuse_unknown_keys(folder)
    calls, misfits = {}, []
    for name in sorted(folder.signatures, key=lambda name: name != "serving_default"):
        try:
            calls[name] = file.inputs_of(folder.signatures[name], folder)
        except InputError as error:
            misfits.append(error)
    if not calls:
        raise misfits[0]
    return calls


def _keyed(seen: Mapping[str, Mapping[str, Amount]], analysis: Analysis) -> dict[str, Amount]:
    """By a node's name alone, unless a namesake in another signature differs or was not seen."""
    names = {
        function.name: {
            *(node.name for node in function.graph.walk()),
            *(value.name for node in function.graph.walk() for value in node.outputs),
            *(value.name for graph in function.graph.graphs() for value in graph.args),
        }
        for function in analysis.model.all_functions
    }
    keyed = {}
    for signature, amounts in seen.items():
        for name, amount in amounts.items():
            is_shared = all(
                seen.get(other, {}).get(name) == amount for other in names if name in names[other]
            )
            keyed[name if is_shared else in_signature(signature, name)] = amount
    return keyed


def _fits_all(entry: Sizes, analysis: Analysis, given: Spec) -> bool:
    """A signature that was not run may have another input of this name."""
    match_sizes([entry], analysis.model, given, faults := list[str]())
    return not faults


def _amounts(tallies: Tallies, sums: Mapping[str, list[int]]) -> Iterator[tuple[str, Amount]]:
    """What runs several times counts by its mean, and what never ran as 0."""

    def mean(total: int, runs: int) -> int:
        return min(max(round(total / max(runs, 1)), -bounds.MAX_ASSUMED), bounds.MAX_ASSUMED)

    for name, (entries, turns) in tallies.loops.items():
        count = round(
            sums[turns][0] / max(sums[entries][0], 1), 3
        )  # An inner loop may seldom make a turn.
        yield name, int(count) if count.is_integer() else count
    for name, sides in tallies.branches.items():
        yield name, Runs(tuple((side, sums[tally][0]) for side, tally in sides.items()))
    for name, tally in tallies.numbers.items():
        yield name, mean(sums[tally][1], sums[tally][0])
    for name, tally in tallies.vectors.items():
        yield name, tuple(mean(total, sums[tally][0]) for total in sums[tally][1:])
    for name, (tally, static) in tallies.shapes.items():
        runs, *totals = sums[tally]
        yield (
            name,
            tuple(
                mean(total, runs) if size is None else size
                for total, size in zip(totals, static, strict=True)
            ),
        )
