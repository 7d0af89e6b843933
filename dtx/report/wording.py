"""What every account of a plan's costs and their causes says alike."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from dtx.report.baseline import Figures, Recorded
from dtx.report.document import Cause, Guess, Signature, Staging
from dtx.sharding import MICRO
from dtx.text import Line, counted, flops, listed, rough, size

COST_HEAD = ("signature", "weights/device", "peak/device", "work/device", "traffic", "collectives")
MICRO_MARK = f"{MICRO} marks the micro-batches. A device has all of those, one after another."

_SETTLING = "State the real figures in the spec, or have dtx init --inputs FILE measure them"
_MOST_INPUTS = 8  # a ranking model has dozens
_MOST_GUESSES = 5  # in each section


def cost_row(name: str, weights: int, each: Figures, guessed: Container[str]) -> list[str]:
    """`guessed` has the costs that rest on a guess."""
    cells = {
        "memory": size(each.peak_device_bytes),
        "work": flops(each.device_flops),
        "traffic": size(each.communication_bytes),
        "collectives": str(each.collectives),
    }
    return [name, size(weights), *(rough(cost in guessed) + cell for cost, cell in cells.items())]


def guess_lines(of_signatures: Iterable[Guess]) -> list[str]:
    """What a spec could say to settle these, under a line that says so."""
    guesses, most = (
        {(guess.section, guess.line): guess for guess in of_signatures}.values(),
        _MOST_GUESSES,
    )
    lines = [f"~ marks what rests on {counted(len(guesses), 'guess', 'guesses')}. {_SETTLING}:"]
    for section in ("samples", "assume"):
        entries = [
            f"    {guess.line}  # {guess.what}" for guess in guesses if guess.section == section
        ]
        rest = (
            [f"    # and {len(entries) - most:,} more; --json lists all"]
            if len(entries) > most
            else []
        )
        lines += [f"  {section}:", *entries[:most], *rest] if entries else []
    return lines if guesses else []


def basis(signatures: Collection[Signature]) -> list[Line]:
    """The lines that go with any table of costs."""
    guesses = (guess for plan in signatures for guess in plan.guesses)
    return [Line(text) for text in (assumptions(signatures), *guess_lines(guesses))]


def assumptions(signatures: Iterable[Signature | Recorded]) -> str:
    """The sentence that goes with any cost of these signatures."""
    dynamic: dict[str, None] = {}
    fixed: dict[str, None] = {}
    loops: dict[str, None] = {}
    for plan in signatures:
        loops |= dict.fromkeys(plan.loops_counted_once if isinstance(plan, Signature) else ())
        for key, entry in plan.inputs.items():
            sizes = (
                "unknown" if entry.sample_shape is None else ",".join(map(str, entry.sample_shape))
            )
            (dynamic if entry.shape is None or None in entry.shape else fixed)[
                f"{key}={sizes or 'scalar'}"
            ] = None
    sizes = listed(dynamic or fixed, _MOST_INPUTS, " ")
    if dynamic:
        sentence = f"Costs assume {sizes}; set other sizes with --sample, or as the spec's samples."
    else:
        sentence = (
            f"Costs are for the fixed sizes {sizes}." if fixed else "The model has no inputs."
        )
    return sentence + (
        f" Loops of unknown length count as one turn: {listed(loops)}." if loops else ""
    )


def prices(signatures: Collection[Signature]) -> list[str]:
    """What these signatures pay to stay exact."""
    widened = sum(each.bytes for plan in signatures for each in plan.collectives if each.widened)
    locked = {name for plan in signatures for name in plan.locked}
    return [
        *(
            [f"Partial sums of halves travel as float32, in transfers of {size(widened)}."]
            if widened
            else []
        ),
        *(
            [
                f"Concurrent calls take turns at the variables and tables that calls change ({len(locked):,})."
            ]
            if locked
            else []
        ),
    ]


def author(cause: Cause, spec: str | None) -> str:
    """Who asks for it: a line of the spec, if any does."""
    if cause.origin != "spec":
        return "the model itself" if cause.origin == "model" else "the default split"
    if cause.spec_line is None:
        return "the option --stages"
    return f"{spec}:{cause.spec_line}" if spec and cause.spec_line else "the spec"


def deed(cause: Cause) -> str:
    subject = f"the {cause.kind} {cause.name}"
    return (
        f"puts {subject} {cause.layout}" if cause.is_place else f"pins {subject} to {cause.layout}"
    )


def demand(cause: Cause, spec: str | None) -> str:
    return f"{author(cause, spec)} {deed(cause)}"


def stretch(layers: Sequence[str]) -> str:
    """The first and the last of a stage's layers, without the scope that they share."""
    if len(layers) < 2:
        return "".join(layers)
    first, last = layers[0].split("/"), layers[-1].split("/")
    shared = sum(first[:end] == last[:end] for end in range(1, min(len(first), len(last))))
    shared = max(
        min(shared, len(first) - 3, len(last) - 3), 0
    )  # The last few parts tell one block from the next.
    return f"{len(layers)}, from {'/'.join(first[shared:])} to {'/'.join(last[shared:])}"


def idleness(staging: Staging) -> str:
    batches = counted(staging.micro_batches, "micro-batch", "micro-batches")
    advice = " With --micro-batches N they work at once." if staging.micro_batches == 1 else ""
    return f"With {batches}, the stages are idle for an estimated {staging.idle_share:.0%} of a call.{advice}"


def compilation(signatures: Mapping[str, Signature]) -> list[str]:
    """What XLA compiles, and the commonest reasons for what it does not."""
    sentences = []
    for name, done in ((name, plan.compiled) for name, plan in signatures.items() if plan.compiled):
        where = f"In {name}, " if len(signatures) > 1 else ""
        whole = f", with all of {listed(done.whole)}" if done.whole else ""
        sentences.append(
            f"{where}XLA compiles {counted(done.ops, 'op')} in {counted(done.pieces, 'piece')}{whole}."
        )
        causes = Counter((each.op, each.reason) for each in done.left_out).most_common()
        outside = (f"{count:,} {op} ({reason})" for (op, reason), count in causes)
        sentences += [f"Left to TensorFlow: {listed(outside)}."] if causes else []
    return sentences
