"""The answer of `dtx explain` as text. `explanation.py` computes it, as JSON."""

import itertools
from collections.abc import Iterator

from dtx.report.document import Tile
from dtx.report.wording import MICRO_BATCH_NOTE, describe_cause
from dtx.sharding import MICRO, Place
from dtx.text import Json, Line, counted, listed, shape_text, size_text

_FEW_STEPS = 8  # a chain of no more is shown in full


def explanation_lines(found: Json, spec: str | None, everything: bool = False) -> list[Line]:
    """Unless `everything` is set, long runs of ops that change nothing are left out."""
    lines = []
    for paragraph in _paragraphs(found, spec, everything):
        lines += [*paragraph, Line()]
    return lines[:-1]


def _paragraphs(found: Json, spec: str | None, everything: bool) -> Iterator[list[Line]]:
    layout = Place.parse(found["at"]).appended_to(found["layout"])
    yield [Line(f"The {found['kind']} {found['name']}, {found['type']}, is {layout}", "bold")]
    if found["at"]:
        yield [Line(f"Not every device has it: {'; '.join(found['placed_because'])}.")]
    if MICRO in found["layout"]:
        yield [Line(MICRO_BATCH_NOTE)]
    if found["pin"]:
        yield [Line(f"It is given: {describe_cause(found['pin'], spec)}.")]
    if devices := found["held_on"]:
        noun = "device" if len(devices) == 1 else "the devices"
        yield [Line(f"It is a lookup table, held on {noun} {listed(map(str, devices), 8)}.")]
    if found["whole_because"]:
        holders = "those that do" if found["at"] else "every device"
        yield [Line(f"It is replicated on {holders}: {found['whole_because']}.")]
    if found["tiles"]:
        yield [Line("Tiles", "bold"), *_tile_lines(found["tiles"])]

    goal = "that operand" if found["whole_because"] else "it"
    for chain in found["chains"]:
        head = Line(f"How the axis {chain['axis']} reaches {goal}", "bold")
        start = (
            describe_cause(chain["pin"], spec) if chain["pin"] else f"it begins at {chain['start']}"
        )
        yield [head, Line(f"  {start}"), *_step_lines(chain["steps"], everything)]

    for conflict in found["conflicts"]:
        yield list(_conflict_lines(conflict))
    if not found["conflicts"]:
        yield [Line("There is no conflict on the way, or at the ops that use it.")]
    if found["transfers"]:
        yield list(_transfer_lines(found))


def _tile_lines(tiles: Json) -> Iterator[Line]:
    def tile_text(tile: Tile) -> str:
        margins = f"margins of {tile.margins_text()}" if any(tile.margins) else "no margins"
        return f"tiles of up to {shape_text(tile.shape)} ({size_text(tile.bytes)}), with {margins}"

    if tiles["counts"]:
        yield Line(f"  A device goes through its block in {shape_text(tiles['counts'])} tiles.")
    if computed := tiles["computed"]:
        loops = f"{counted(len(computed.loops), 'loop')} ({listed(computed.loops)})"
        yield Line(f"  It is computed by {loops}, in {tile_text(computed)}.")
        yield Line("  It is also kept in full." if computed.kept else "  It never exists in full.")
    elif untiled := tiles["untiled"]:
        size = size_text(untiled.bytes)
        yield Line(f"  Its op runs in one piece, on {size}, as {untiled.reason}.")
    elif not tiles["counts"]:
        yield Line("  It is in one piece, since tiles would save little or do not reach it.")
    for loop, tile in tiles["read"].items():
        yield Line(f"  The loop {loop} reads it in {tile_text(tile)}.")


def _step_lines(steps: list[Json], everything: bool) -> Iterator[Line]:
    def line(step: Json) -> Line:
        direction = "forward" if step["forward"] else "backward"
        return Line(f"  {direction} through {step['op']} to {step['name']}: {step['layout']}")

    for _, group in itertools.groupby(steps, lambda step: (step["layout"], step["forward"])):
        run = list(group)
        if everything or len(steps) <= _FEW_STEPS or len(run) <= 3:
            yield from map(line, run)
        else:
            skipped = counted(len(run) - 2, "op")
            yield line(run[0])
            yield Line(f"  ... unchanged through {skipped}; --all shows them", "dim")
            yield line(run[-1])


def _conflict_lines(conflict: Json) -> Iterator[Line]:
    yield Line(f"Conflict at {conflict['node']} ({conflict['op']})", "bold")
    for tensor in conflict["tensors"]:
        spec_lines = [str(cause.spec_line) for cause in tensor["causes"] if cause.spec_line]
        origin = f", from spec line {', '.join(spec_lines)}" if spec_lines else ""
        yield Line(f"  the {tensor['role']} {tensor['name']} is {tensor['layout']}{origin}")

    sizes = [f"{key}={','.join(map(str, shape))}" for key, shape in conflict["priced_at"].items()]
    yield Line(f"  Resolved by the bytes that each option moves, at {' '.join(sizes)}:")
    for option in conflict["options"]:
        text = f"{size_text(option['bytes']):>10}  with operands {' and '.join(option['operands'])}"
        if option["chosen"]:
            yield Line(f"    chosen {text}", "green")
        else:
            yield Line(f"           {text}")


def _transfer_lines(found: Json) -> Iterator[Line]:
    yield Line("Data that moves at the ops that produce and use it", "bold")
    for transfer in found["transfers"]:
        tensor = transfer.weight or transfer.tensor
        layouts = " -> ".join(transfer.layout_texts())
        yield Line(f"  {transfer.bytes_text()}, {transfer}: {tensor}, {layouts}")
    yield Line(found["assumptions"])
