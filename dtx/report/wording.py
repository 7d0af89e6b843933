"""The sentences and table rows about costs and causes that several commands and the page share."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from dtx.planning.cost.kinds import Cost
from dtx.report.baseline import Figures, RecordedSignature
from dtx.report.document import Cause, Guess, Signature, Staging
from dtx.sharding import MICRO
from dtx.text import Line, counted, flops_text, guess_mark, listed, size_text

COST_HEAD = ("signature", "weights/device", "peak/device", "work/device", "traffic", "collectives")
MICRO_BATCH_NOTE = f"{MICRO} marks the micro-batches. A device has all of those, one after another."

_MAX_INPUTS = 8  # A ranking model has dozens.
_MAX_GUESSES_PER_SECTION = 5
_DISTINCTIVE_COMPONENTS = 3  # The last components of a layer's name tell one block from the next.


def cost_row(name: str, weights: int, figures: Figures, guessed: Container[str]) -> list[str]:
    """A signature's row under `COST_HEAD`. `guessed` names the costs that depend on a guess."""
    cells = {
        Cost.MEMORY: size_text(figures.peak_device_bytes),
        Cost.WORK: flops_text(figures.device_flops),
        Cost.TRAFFIC: size_text(figures.communication_bytes),
        Cost.COLLECTIVES: str(figures.collectives),
    }
    return [
        name,
        size_text(weights),
        *(guess_mark(cost in guessed) + cell for cost, cell in cells.items()),
    ]


def guess_lines(guesses: Iterable[Guess]) -> list[str]:
    """The spec entries that would replace these guesses, under a line that explains them."""
    distinct = {(guess.section, guess.line): guess for guess in guesses}.values()
    if not distinct:
        return []
    lines = [
        f"~ marks what rests on {counted(len(distinct), 'guess', 'guesses')}. "
        "State the real figures in the spec, or have dtx init --inputs FILE measure them:"
    ]
    for section in ("samples", "assume"):
        in_section = [guess for guess in distinct if guess.section == section]
        if in_section:
            lines.append(f"  {section}:")
        for guess in in_section[:_MAX_GUESSES_PER_SECTION]:
            lines.append(f"    {guess.line}  # {guess.what}")
        unlisted = len(in_section) - _MAX_GUESSES_PER_SECTION
        if unlisted > 0:
            lines.append(f"    # and {unlisted:,} more; --json lists all")
    return lines


def cost_notes(signatures: Collection[Signature]) -> list[Line]:
    """The notes under any table of costs: the input sizes and the guesses that it assumes."""
    guesses = (guess for signature in signatures for guess in signature.guesses)
    return [Line(text) for text in (sizes_note(signatures), *guess_lines(guesses))]


def sizes_note(signatures: Iterable[Signature | RecordedSignature]) -> str:
    """Says at which input sizes costs are counted, and which loops count only once."""
    dynamic: dict[str, None] = {}
    fixed: dict[str, None] = {}
    loops: dict[str, None] = {}
    for signature in signatures:
        if isinstance(signature, Signature):
            loops |= dict.fromkeys(signature.loops_counted_once)
        for key, entry in signature.inputs.items():
            sample = f"{key}={_sizes_text(entry.sample_shape)}"
            if entry.shape is None or None in entry.shape:
                dynamic[sample] = None
            else:
                fixed[sample] = None
    sizes = listed(dynamic or fixed, _MAX_INPUTS, " ")
    if dynamic:
        text = f"Costs assume {sizes}; set other sizes with --sample, or as the spec's samples."
    elif fixed:
        text = f"Costs are for the fixed sizes {sizes}."
    else:
        text = "The model has no inputs."
    if loops:
        text += f" Loops of unknown length count as one iteration: {listed(loops)}."
    return text


def _sizes_text(shape: Sequence[int] | None) -> str:
    if shape is None:
        return "unknown"
    return ",".join(map(str, shape)) if shape else "scalar"


def exactness_notes(signatures: Collection[Signature]) -> list[str]:
    """What these signatures pay, in traffic and in waiting, to give the original's results."""
    transfers = (transfer for signature in signatures for transfer in signature.collectives)
    widened_bytes = sum(transfer.bytes for transfer in transfers if transfer.widened)
    locked = {name for signature in signatures for name in signature.locked}
    notes = []
    if widened_bytes:
        notes.append(
            "Partial sums of 16-bit floats travel as float32, "
            f"in transfers of {size_text(widened_bytes)}."
        )
    if locked:
        notes.append(
            "Concurrent calls run one at a time where they use the variables and tables that "
            f"calls change ({len(locked):,})."
        )
    return notes


def cause_source(cause: Cause, spec: str | None) -> str:
    """Who asks for a pin or a place: a line of the spec, an option, the model or the default."""
    if cause.origin == "model":
        return "the model itself"
    if cause.origin != "spec":
        return "the default split"
    if cause.spec_line is None:
        return "the option --stages"
    return f"{spec}:{cause.spec_line}" if spec and cause.spec_line else "the spec"


def cause_action(cause: Cause) -> str:
    """What is asked for, as in "pins the input x to [data, null]"."""
    subject = f"the {cause.kind} {cause.name}"
    if cause.is_place:
        return f"puts {subject} {cause.layout}"
    return f"pins {subject} to {cause.layout}"


def describe_cause(cause: Cause, spec: str | None) -> str:
    """A cause as a clause, as in "spec.yaml:3 pins the input x to [data, null]"."""
    return f"{cause_source(cause, spec)} {cause_action(cause)}"


def layer_range(layers: Sequence[str]) -> str:
    """How many layers a stage has, and the first and the last without the scope that they share."""
    if len(layers) < 2:
        return "".join(layers)
    first = layers[0].split("/")
    last = layers[-1].split("/")
    most_to_drop = min(len(first), len(last)) - _DISTINCTIVE_COMPONENTS
    shared = 0
    while shared < most_to_drop and first[shared] == last[shared]:
        shared += 1
    return f"{len(layers)}, from {'/'.join(first[shared:])} to {'/'.join(last[shared:])}"


def idle_note(staging: Staging) -> str:
    """Says how large the pipeline's bubble is."""
    batches = counted(staging.micro_batches, "micro-batch", "micro-batches")
    text = (
        f"With {batches}, the stages are idle for an estimated {staging.idle_share:.0%} of a call."
    )
    if staging.micro_batches == 1:
        text += " With --micro-batches N they work at once."
    return text


def compilation_notes(signatures: Mapping[str, Signature]) -> list[str]:
    """What XLA compiles, and the most common reasons for what it does not."""
    notes = []
    for name, signature in signatures.items():
        compiled = signature.compiled
        if not compiled:
            continue
        where = f"In {name}, " if len(signatures) > 1 else ""
        amount = f"{counted(compiled.ops, 'op')} in {counted(compiled.pieces, 'piece')}"
        control_flow = f", with all of {listed(compiled.whole)}" if compiled.whole else ""
        notes.append(f"{where}XLA compiles {amount}{control_flow}.")
        if compiled.left_out:
            causes = Counter((node.op, node.reason) for node in compiled.left_out).most_common()
            left_out = (f"{count:,} {op} ({reason})" for (op, reason), count in causes)
            notes.append(f"Left to TensorFlow: {listed(left_out)}.")
    return notes
