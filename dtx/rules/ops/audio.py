"""Spectrograms and cepstral coefficients, split by channel or in time."""

from collections.abc import Sequence

from dtx.ir import Node, dims
from dtx.rules.declaration import UNSPLIT, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.windows import Window
from dtx.spmd import Sharded

_TIME = "time"


@rule("AudioSpectrogram")
def spectrogram(node: Node) -> Rule:
    """Each device takes the samples under its own frames, which is its block and a halo."""
    samples = node.inputs[0].dims[0]
    width = node.attrs["window_size"]
    stride = node.attrs["stride"]
    frames = dims.maximum((samples - width) // stride + 1, 0)
    window = Window(samples, width, stride, padding_before=0, count=frames)
    transform_length = 1 << (width - 1).bit_length()  # the next power of two

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = [[window.inputs_under(block)] for block in op.blocks(_TIME, frames)]
        audio = op.fetch(op.operands[0], {0: (_TIME, wanted)}, "Halo")
        return op.local(Local.unchanged, [audio])

    return Rule(
        [[Resized(_TIME), "channel"]],
        [["channel", Resized(_TIME, frames), Unsplit(transform_length // 2 + 1)]],
        expand_if_split=[_TIME],
        expand=expand,
        emit_hooks=[Local.unchanged],
        fails_on_empty=True,
    )


@rule("Mfcc")
def cepstral_coefficients(node: Node) -> Rule:
    coefficients = Unsplit(node.attrs["dct_coefficient_count"])
    return Rule(
        [["channel", _TIME, UNSPLIT]],
        [["channel", _TIME, coefficients]],
        fails_on_empty=True,
        may_fail=True,
    )
