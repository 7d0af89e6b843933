"""report.html: one file that holds its data, its style and its script, and asks the network for nothing."""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from msgspec import to_builtins

from dtx.report.document import Report
from dtx.report.render.view import view

_SCRIPTS = (
    "elements",
    "address",
    "transfers",
    "tensors",
    "layers",
    "search",
    "devices",
    "summary",
    "start",
)


def render_html(report: Report) -> str:
    def read(name: str) -> str:
        return resources.files("dtx.report.render").joinpath("page", name).read_text("utf-8")

    script = "\n".join(['"use strict";', *(read(f"{name}.js") for name in _SCRIPTS)])
    # Names reach the page only as JSON, with no `<` that could end its element, and from there as text nodes.
    data = json.dumps(to_builtins(view(report)), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Template(read("page.html"))
    return page.substitute(style=read("page.css"), script=script, script_digest=digest, data=data)
