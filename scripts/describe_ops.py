"""Write docs/ops.md from the rules: python -m scripts.describe_ops"""

from __future__ import annotations

import textwrap
from pathlib import Path

from dtx.rules import FAMILIES, STRUCTURAL, supported_ops
from dtx.rules.declaration import RULES

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
_INTRODUCTION = """\
# Supported ops

dtx shards {count} op types. Each is tested against unsharded TensorFlow, in values and in traffic. Any other op runs
whole on gathered operands, and the report lists it as a fallback. So does a listed op whose axis or rank is known only
at run time. `dtx inspect ops MODEL` names a model's ops that have no rule.

This page is generated: `python -m scripts.describe_ops`.
"""


def _section(title: str, summary: str, ops: list[str]) -> str:
    return f"\n## {title}\n\n{summary}\n\n{textwrap.fill(', '.join(sorted(ops)), 120)}\n"


def render() -> str:
    sections = [
        _section(
            family.__name__.rpartition(".")[2].capitalize(),
            (family.__doc__ or "").strip(),
            [op for op, rule in RULES.items() if rule.__module__ == family.__name__],
        )
        for family in FAMILIES
    ]
    sections.append(_section("Structure", "Calls are inlined, and loops and branches opened.", list(STRUCTURAL)))
    return _INTRODUCTION.format(count=len(supported_ops())) + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
