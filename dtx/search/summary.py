"""What a search found and what it compared, as `dtx plan --json` prints it."""

import math

from msgspec import Struct

from dtx.search.attempts import Attempt
from dtx.search.comparison import Origin
from dtx.spec import STAGE_AXIS, Spec
from dtx.text import counted


class Candidate(Struct):
    """One of the plans that a search has compared."""

    name: str
    mesh: dict[str, int]
    devices: int
    device_weight_bytes: int  # on the device that has the most
    peak_device_bytes: int
    estimated_seconds: float  # for one call of each signature
    fits: bool
    chosen: bool


class Summary(Struct):
    """The spec that was found, the candidates, and what qualifies them."""

    spec: str  # as YAML
    mesh: dict[str, int]
    estimated_seconds: float
    signatures: list[str]  # All times are for one call of each of these.
    has_given_rates: bool  # Otherwise the times are at round figures.
    are_fewest_devices: bool  # The search has looked for fewer, and found none that fit.
    candidates: list[Candidate]  # The first has one device.
    without_result: list[str]  # the names of the meshes on which no layouts were found
    timed_out: bool
    assumed_samples: list[str]  # those that the user did not give, as INPUT=SIZES
    guesses: list[str]  # the other guesses behind the costs, as entries of `assume`
    splitting_is_slower: bool = False  # than one device, whether that fits or not

    def __post_init__(self) -> None:
        split = [each.estimated_seconds for each in self.candidates if each.devices > 1]
        self.splitting_is_slower = bool(split) and min(split) > self.candidates[0].estimated_seconds


def describe(attempt: Attempt, origin: Origin, is_chosen: bool) -> Candidate:
    plan = attempt.plan
    names = {
        Origin.ONE_DEVICE: "one device",
        Origin.REPLICAS: "replicas, with the batch split",
        Origin.SEARCHED: mesh_title(plan.spec),
    }
    return Candidate(
        name=names[origin],
        mesh=dict(plan.mesh),
        devices=plan.mesh.devices,
        device_weight_bytes=plan.most_weights(),
        peak_device_bytes=plan.most_memory(),
        estimated_seconds=attempt.seconds,
        fits=attempt.fits,
        chosen=is_chosen,
    )


def mesh_title(spec: Spec) -> str:
    """A spec's mesh, with its stages unless the axis's name says that, micro-batches and tiles."""
    title = str(spec.mesh)
    if spec.stages and spec.stages.axis != STAGE_AXIS:
        title += f" with stages along {spec.stages.axis}"
    if spec.stages and spec.stages.micro_batches > 1:
        title += f", {spec.stages.micro_batches} micro-batches"
    if spec.tiles:
        title += f" in {counted(max(math.prod(entry.counts) for entry in spec.tiles), 'tile')}"
    return title
