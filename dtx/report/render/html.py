"""Renders report.html: one file with its data, style and script, which needs no network."""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from msgspec import to_builtins

from dtx.report.document import Report
from dtx.report.render.view import view

# The files under page/ are joined in this order, and share one scope.
_SCRIPTS = (
    "elements",
    "lists",
    "address",
    "transfers",
    "tensors",
    "layers",
    "search",
    "devices",
    "tiles",
    "summary",
    "start",
)


def render_html(report: Report) -> str:
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    # The page's Content-Security-Policy lets only the script with this digest run.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Names from the model reach the page only as JSON, and from there as text nodes. No `<` is
    # left that could end the JSON's element.
    data = json.dumps(to_builtins(view(report)), separators=(",", ":")).replace("<", "\\u003c")
    page = Template(_read("page.html"))
    return page.substitute(style=_read("page.css"), script=script, script_digest=digest, data=data)


def _read(name: str) -> str:
    return resources.files("dtx.report.render").joinpath("page", name).read_text("utf-8")
