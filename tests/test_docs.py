"""The manual's commands run, its specs parse, its links resolve, and its examples are current."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tensorflow as tf

import dtx
from dtx.spec import parse_spec
from scripts import describe_ops
from tests.support import normal

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
DOWNLOADS = ("pip install", "benchmarks.pretrained", "venv", "pytest")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(page, folder):
    commands = [
        part
        for block in blocks(page, "sh")
        for line in block.splitlines()
        for part in line.split(" && ")
    ]
    script = "\n".join(
        command for command in commands if not any(word in command for word in DOWNLOADS)
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readme(tmp_path):
    run_commands("README.md", tmp_path)
    assert all(
        (tmp_path / "dtx-example" / name).exists()
        for name in ("model-dtx", "out8/report.html", "plan.json")
    )


def test_the_tutorial_on_a_small_model_with_the_same_signature(tmp_path):
    module = tf.Module()
    module.table, module.up, module.down = (
        tf.Variable(normal(*shape) / 8) for shape in ((200, 16), (16, 64), (64, 16))
    )

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def serve(input_ids, attention_mask):
        x = tf.gather(module.table, input_ids) * tf.cast(attention_mask, tf.float32)[..., None]
        return {
            "logits": tf.matmul(
                x + tf.tanh(x @ module.up) @ module.down, module.table, transpose_b=True
            )
        }

    tf.saved_model.save(module, str(tmp_path / "distilbert"), signatures=serve)
    run_commands("docs/getting-started/tutorial.md", tmp_path)
    assert all((tmp_path / name).exists() for name in ("result.npz", "plan.json", "found.yaml"))


def test_the_recipe_for_ranking(tmp_path):
    subprocess.run(
        [sys.executable, "-c", *blocks("docs/guides/recommenders.md", "python")],
        cwd=tmp_path,
        check=True,
    )
    run_commands("docs/guides/recommenders.md", tmp_path)
    spec = parse_spec((tmp_path / "spec.yaml").read_text(), "spec.yaml")
    assert {pin.key: str(pin.layout) for pin in spec.variables} == dict.fromkeys(
        ("items", "users"), "[data, null]"
    )
    (plan,) = json.loads((tmp_path / "ranker-4/report.json").read_text())["signatures"].values()
    assert plan["communication_bytes"] < 500_000 and not plan["guesses"] and not plan["fallbacks"]


@pytest.mark.parametrize(
    "text",
    blocks("docs/guides/parallelism.md", "yaml")
    + blocks("docs/getting-started/tutorial.md", "yaml"),
)
def test_specs_parse(text):
    assert parse_spec(text, "recipe.yaml").faults == ()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_page_of_ops_is_current():
    assert describe_ops.PAGE.read_text() == describe_ops.render(), (
        "run: python -m scripts.describe_ops"
    )


def test_the_public_api_is_documented():
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in dtx.__all__ if f"`{name}" not in page or not getattr(dtx, name)] == []


def test_the_example_rule_is_a_real_one():
    example = textwrap.dedent(blocks("docs/internals/architecture.md", "python")[0]).strip()
    assert example in (ROOT / "dtx/rules/ops/elementwise.py").read_text()
