"""Arguments and options that several commands share. Give each option the default None, or False for a switch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    Path, Argument(metavar="MODEL", help="A SavedModel folder, or a GraphDef (.pb or .pbtxt).", show_default=False)
]
Out = Annotated[Path, Argument(metavar="OUT", help="A folder that dtx expand wrote.", show_default=False)]

Mesh = Annotated[
    str | None, Option("--mesh", metavar="AXES", help="The devices, as in data=2,model=4. Overrides the spec.")
]
Spec = Annotated[Path | None, Option("--spec", metavar="FILE", help="A YAML file of layouts.")]
Signatures = Annotated[
    list[str] | None, Option("--signature", metavar="NAME", help="Take only this signature. Repeatable.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=SIZES", help="Fix an input's sizes, as in tokens=?,128. Repeatable."),
]
Samples = Annotated[
    list[str] | None,
    Option("--sample", metavar="INPUT=SIZES", help="Sizes to assume for costs where they are dynamic. Repeatable."),
]
Fetch = Annotated[list[str] | None, Option("--fetch", metavar="NODE", help="An output of a GraphDef. Repeatable.")]
Tags = Annotated[
    str | None, Option("--tags", metavar="TAGS", help="The tag set to take from a SavedModel, as in serve,gpu.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Inputs = Annotated[
    Path | None, Option("--inputs", metavar="FILE", help="An .npz file with one array for each input, by its key.")
]
AllowUnsafeOps = Annotated[
    bool, Option("--allow-unsafe-ops", help="Run a model even if it has ops that write files or call Python.")
]
Original = Annotated[
    Path | None, Option("--model", metavar="MODEL", help="The original, if it is no longer where it was expanded from.")
]

Workers = Annotated[
    int | None, Option("--workers", metavar="N", help="Start N local worker processes and run on them.")
]
Cluster = Annotated[
    str | None,
    Option("--cluster", metavar="FILE", help="A JSON file of the workers' addresses, or TF_CONFIG for that variable."),
]
TrustNetwork = Annotated[
    bool, Option("--trust-network", help="Accept that workers run whatever anyone who reaches their ports sends.")
]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", min=0.1, max=1e6, help="How long a worker may stay silent.")
]


def split_tags(tags: str | None) -> list[str] | None:
    return None if tags is None else [tag.strip() for tag in tags.split(",") if tag.strip()]
