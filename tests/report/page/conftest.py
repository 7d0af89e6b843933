"""A browser, and a model with something for each section of the page."""

import shutil

import pytest
import tensorflow as tf
from msgspec import convert
from playwright.sync_api import sync_playwright

import dtx
from dtx.report.document import Report
from dtx.report.render.html import render_html
from tests.support import normal
from tests.support.reports import spec_file

SPEC = """\
mesh: {model: 4}
inputs:
  x: replicated
variables:
  dense/kernel: [null, model]
  dense_1/kernel: [model, null]  # by rows
  "*_[24]/kernel": [null, model]
  "*_[35]/kernel":
    - model
    - null
  "*/query/kernel": [model, null]
outputs:
  y: replicated
assume:
  while: 12
tensors:
  "*Tanh*": replicated
"""
WIDTHS = {"dense": (64, 32), "dense_1": (32, 48), "dense_2": (48, 32), "dense_3": (32, 32)}
WIDTHS |= {"dense_4": (32, 32), "dense_5": (32, 32), "attention/query": (32, 32)}


def export(folder):
    """Exports pairs of layers, followed by 30 layers that move nothing.

    One signature goes on with a loop, and with nine ops that have no rule.
    """
    module = tf.Module()
    module.kernels = {
        name: tf.Variable(normal(*shape), name=f"{name}/kernel") for name, shape in WIDTHS.items()
    }

    def layer(name, x):
        with tf.name_scope(f"net/{name}"):
            return x @ module.kernels[name]

    def serve(x):
        for name in list(WIDTHS)[:-1]:
            x = layer(name, x)
        for at in range(30):
            with tf.name_scope(f"net/squash_{at}"):
                x = tf.tanh(x + 1)
        return {"y": x}

    def generate(x):
        _, x = tf.while_loop(
            lambda step, x: x[0, 0] > step,
            lambda step, x: (step + 1, tf.tanh(layer("attention/query", tf.tanh(x)))),
            (0.0, serve(x)["y"]),
        )
        x = x[:, :3]
        for _ in range(9):
            x = tf.linalg.cross(x, x + 1)
        return {"y": x}

    x = tf.TensorSpec([8, 64], name="x")
    functions = {"serving_default": serve, "generate": generate}
    signatures = {name: tf.function(each, [x], autograph=False) for name, each in functions.items()}
    tf.saved_model.save(module, str(folder), signatures=signatures)
    return folder


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return export(tmp_path_factory.mktemp("page") / "net")


@pytest.fixture(scope="package")
def report(model):
    return dtx.analyze(model, spec=spec_file(model.parent, SPEC))


@pytest.fixture(scope="package")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page. The test fails if its script does, or if it asks for another file."""
    context, file, faults = browser.new_context(), tmp_path / "report.html", []
    context.on("weberror", lambda each: faults.append(each.error.stack))
    context.on("console", lambda each: faults.append(each.text))
    context.on(
        "request", lambda each: each.url.startswith(file.as_uri()) or faults.append(each.url)
    )

    def opened(report, fragment="", width=1280):
        file.write_text(render_html(convert(report, Report)))
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(f"{file.as_uri()}#{fragment}")
        return page

    yield opened
    context.close()
    assert not faults
