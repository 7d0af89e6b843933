"""What every account of a plan's costs says alike."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from dtx.report.baseline import Figures, Recorded
from dtx.report.document import Signature
from dtx.text import counted, flops, listed, size

COST_HEAD = ("signature", "weights/device", "peak/device", "work/device", "traffic", "collectives")

_MOST_INPUTS = 8  # a ranking model has dozens


def cost_rows(weights: int, signatures: Mapping[str, Figures]) -> list[list[str]]:
    def cells(each: Figures) -> list[str]:
        return [size(each.peak_device_bytes), flops(each.device_flops), size(each.communication_bytes)]

    return [[name, size(weights), *cells(each), str(each.collectives)] for name, each in signatures.items()]


def assumptions(signatures: Iterable[Signature | Recorded]) -> str:
    """The sentence that goes with any cost of these signatures."""
    dynamic: dict[str, None] = {}
    fixed: dict[str, None] = {}
    loops: dict[str, None] = {}
    for plan in signatures:
        loops |= dict.fromkeys(plan.loops_counted_once if isinstance(plan, Signature) else ())
        for key, entry in plan.inputs.items():
            sizes = "unknown" if entry.sample_shape is None else ",".join(map(str, entry.sample_shape))
            (dynamic if entry.shape is None or None in entry.shape else fixed)[f"{key}={sizes or 'scalar'}"] = None
    sizes = listed(dynamic or fixed, _MOST_INPUTS, " ")
    if dynamic:
        sentence = f"Costs assume {sizes}; set other sizes with --sample, or as the spec's samples."
    else:
        sentence = f"Costs are for the fixed sizes {sizes}." if fixed else "The model has no inputs."
    return sentence + (f" Loops of unknown length count as one turn: {listed(loops)}." if loops else "")


def prices(signatures: Collection[Signature]) -> list[str]:
    """What these signatures pay to stay exact."""
    widened = sum(each.bytes for plan in signatures for each in plan.collectives if each.widened)
    locked = {name for plan in signatures for name in plan.locked}
    return [
        *([f"Partial sums of halves travel as float32, in transfers of {size(widened)}."] if widened else []),
        *(
            [f"Concurrent calls take turns at the variables and tables that calls change ({len(locked):,})."]
            if locked
            else []
        ),
    ]


def compilation(signatures: Mapping[str, Signature]) -> list[str]:
    """What XLA compiles, and the commonest reasons for what it does not."""
    sentences = []
    for name, done in ((name, plan.compiled) for name, plan in signatures.items() if plan.compiled):
        where = f"In {name}, " if len(signatures) > 1 else ""
        whole = f", with all of {listed(done.whole)}" if done.whole else ""
        sentences.append(f"{where}XLA compiles {counted(done.ops, 'op')} in {counted(done.pieces, 'piece')}{whole}.")
        causes = Counter((each.op, each.reason) for each in done.left_out).most_common()
        outside = (f"{count:,} {op} ({reason})" for (op, reason), count in causes)
        sentences += [f"Left to TensorFlow: {listed(outside)}."] if causes else []
    return sentences
