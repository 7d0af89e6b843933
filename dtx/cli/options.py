"""Arguments and options that several commands share, singly and in groups."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from dtx.planning.request import Request
    from dtx.runtime.cluster import Workers

Command = Callable[..., None]
Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A SavedModel folder, or a GraphDef (.pb or .pbtxt).",
        show_default=False,
    ),
]
Out = Annotated[
    Path, Argument(metavar="OUT", help="A folder that dtx expand wrote.", show_default=False)
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Match = Annotated[str | None, Option(metavar="GLOB", help="Only the names that this matches.")]
All = Annotated[bool, Option("--all", help="List everything, and fold no repeated layers.")]
Inputs = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="An .npz file with an array for each input key, or a TFRecord file."
    ),
]
AllowUnsafeOps = Annotated[
    bool,
    Option(
        "--allow-unsafe-ops", help="Run a model even if it has ops that write files or call Python."
    ),
]
Original = Annotated[
    Path | None,
    Option(
        "--model",
        metavar="MODEL",
        help="The original, if it is no longer where it was expanded from.",
    ),
]
Cluster = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A JSON file of the workers' addresses, or TF_CONFIG for that variable.",
    ),
]
TrustNetwork = Annotated[
    bool,
    Option(
        "--trust-network",
        help="Accept that workers run whatever anyone who reaches their ports sends.",
    ),
]


@dataclass(kw_only=True)
class CustomOps:
    op_libraries: Annotated[
        list[Path] | None,
        Option("--op-library", metavar="FILE", help="A shared library of custom ops. Repeatable."),
    ] = None
    imports: Annotated[
        list[str] | None,
        Option(
            "--import",
            metavar="MODULE",
            help="A Python module that registers custom ops. Repeatable.",
        ),
    ] = None

    def __post_init__(self) -> None:
        from dtx.tf.ops import custom_ops

        custom_ops.choose(self.op_libraries or (), self.imports or ())


@dataclass
class Planning(CustomOps):
    mesh: Annotated[
        str | None,
        Option(metavar="AXES", help="The devices, as in data=2,model=4. Overrides the spec."),
    ] = None
    stages: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Cut the model into N consecutive parts, on a first axis, stage.",
        ),
    ] = None
    micro_batches: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Cut the batch into N parts, so that the stages work at once."
        ),
    ] = None
    spec: Annotated[Path | None, Option(metavar="FILE", help="A YAML file of layouts.")] = None
    signatures: Annotated[
        list[str] | None,
        Option("--signature", metavar="NAME", help="Take only this signature. Repeatable."),
    ] = None
    shapes: Annotated[
        list[str] | None,
        Option(
            "--shape",
            metavar="INPUT=SIZES",
            help="Fix an input's sizes, as in tokens=?,128. Repeatable.",
        ),
    ] = None
    samples: Annotated[
        list[str] | None,
        Option(
            "--sample",
            metavar="INPUT=SIZES",
            help="Sizes to assume for costs where they are dynamic. Repeatable.",
        ),
    ] = None
    fetch: Annotated[
        list[str] | None, Option(metavar="NODE", help="An output of a GraphDef. Repeatable.")
    ] = None
    tags: Annotated[
        str | None,
        Option(
            "--tags", metavar="TAGS", help="The tag set to take from a SavedModel, as in serve,gpu."
        ),
    ] = None

    def request(self, model: Path) -> "Request":
        from dtx.planning.request import Request

        tags = (
            None
            if self.tags is None
            else [tag.strip() for tag in self.tags.split(",") if tag.strip()]
        )
        sizes = self.shapes or (), self.samples or ()
        staging = self.stages, self.micro_batches
        return Request(
            model,
            self.mesh,
            self.spec,
            self.signatures or (),
            *sizes,
            self.fetch or (),
            tags,
            *staging,
        )


@dataclass
class Running(CustomOps):
    workers: Annotated[
        int | None, Option(metavar="N", help="Start N local worker processes and run on them.")
    ] = None
    cluster: Cluster = None
    trust_network: TrustNetwork = False
    timeout: Annotated[
        float,
        Option(metavar="SECONDS", min=0.1, max=1e6, help="How long a worker may stay silent."),
    ] = 60

    def chosen(self) -> "Workers":
        from dtx.runtime.cluster import Workers

        return Workers(self.workers, self.cluster, self.trust_network, self.timeout)


def grouped(without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Typer has no groups of options. This offers a dataclass's fields in place of a parameter of that type."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        groups: dict[str, Any] = {
            name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
        }
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        offered = [
            p
            for name in own
            for p in members.get(name, {name: own[name]}).values()
            if p.name not in without
        ]

        @functools.wraps(command)
        def call(**given: Any) -> None:
            made = {
                name: groups[name](**{k: given.pop(k) for k in members[name] if k in given})
                for name in groups
            }
            command(**given, **made)

        call.__annotations__ = {each.name: each.annotation for each in offered}
        call.__dict__["__signature__"] = inspect.Signature(
            [each.replace(kind=each.KEYWORD_ONLY) for each in offered]
        )
        return call

    return decorate
