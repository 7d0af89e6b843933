"""Write docs/reference/ops.md from the rules: python -m scripts.describe_ops"""

from __future__ import annotations

import textwrap
from pathlib import Path

from dtx.rules import FAMILIES, STRUCTURAL, Trait, has, supported_ops
from dtx.rules.declaration import RULES

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "ops.md"
_INTRODUCTION = """\
# Supported ops

dtx has sharding rules for {count} op types. Each is tested against unsharded TensorFlow, for its
values and its traffic.

- {sharding} of them can be sharded.
- {shape_only} are "shape only". Their rule gives the shapes of the results and splits nothing, so
  every device runs all of the op. If an operand had to be gathered, the report lists a fallback.
- Any other op runs replicated too, and the report lists it as a fallback. So does a listed op whose
  axis or rank is known only at run time.

`dtx inspect ops MODEL` names the ops of a model that do not shard.

This page is generated: `python -m scripts.describe_ops`.
"""


def _section(title: str, summary: str, ops: list[str]) -> str:
    lists = {
        start: ", ".join(sorted(op for op in ops if has(op, Trait.SHAPE_ONLY) == bool(start)))
        for start in ("", "Shape only: ")
    }
    paragraphs = [textwrap.fill(start + names, 100) for start, names in lists.items() if names]
    return "\n\n".join([f"\n## {title}", summary, *paragraphs]) + "\n"


def render() -> str:
    supported = supported_ops()
    sections = [
        _section(
            family.__name__.rpartition(".")[2].capitalize(),
            (family.__doc__ or "").strip(),
            [
                op
                for op, rule in RULES.items()
                if rule.__module__ == family.__name__ and op in supported
            ],
        )
        for family in FAMILIES
    ]
    sections.append(
        _section("Structure", "Calls are inlined, and loops and branches opened.", list(STRUCTURAL))
    )
    count, shape_only = len(supported), sum(has(op, Trait.SHAPE_ONLY) for op in RULES)
    return _INTRODUCTION.format(
        count=count, sharding=count - shape_only, shape_only=shape_only
    ) + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
