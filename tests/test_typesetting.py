"""Fitting lines, tables and commands to a width."""

import random
import subprocess

import pytest
import yaml
from rich.cells import cell_len

from dtx.text import Command, Drawing, Line, Table, merge_alike
from dtx.typesetting import UNLIMITED, typeset

LONG_NAME = "model/encoder/block_0/attention/query/kernel"
WEIGHTS = Table(
    ["weight", "unused", "bytes", "layout"],
    [[LONG_NAME, "", "4.0 KiB", "[null, model]"], ["bias", "", "64 B", "[model]"]],
    right_aligned=[2],
)


def texts(element, width=UNLIMITED):
    return [line.text for line in typeset([element], width)]


def test_a_table_has_no_empty_column():
    assert texts(WEIGHTS) == [
        "weight                                          bytes  layout",
        "model/encoder/block_0/attention/query/kernel  4.0 KiB  [null, model]",
        "bias                                             64 B  [model]",
    ]


def test_a_long_name_gets_its_own_line():
    assert texts(WEIGHTS, 44) == [
        "weight                  bytes  layout",
        LONG_NAME,
        "                      4.0 KiB  [null, model]",
        "bias                     64 B  [model]",
    ]


def test_a_wide_column_moves_below_its_rows():
    assert texts(Table(["stage", "layers", "work"], [["0", LONG_NAME, "9 FLOP"]], [2]), 54) == [
        "stage    work",
        "0      9 FLOP",
        f"  layers: {LONG_NAME}",
    ]


def test_sizes_and_layouts_are_not_broken():
    assert texts(Line("it moves all of the 1.5 MiB and is then [data, null]"), 26) == [
        "it moves all of the",
        "  1.5 MiB and is then",
        "  [data, null]",
    ]


def test_yaml_stays_valid():
    lines = texts(Line("    while: 12  # the iterations of a loop that no counter ends"), 30)
    assert len(lines) == 3 and yaml.safe_load("\n".join(["assume:", *lines])) == {
        "assume": {"while": 12}
    }


def test_a_drawing_is_never_broken():
    drawing = Drawing([Line("+---" * 10)], instead=[Line("a list")])
    assert (texts(drawing, 40), texts(drawing, 39)) == (["+---" * 10], ["a list"])


def test_a_break_starts_no_command_of_a_ci_runner():
    lines = texts(Line(f"{'x' * 23} ::error::boom"), 24)
    assert len(lines) == 2 and not lines[1].lstrip().startswith("::")


def random_word(rng):
    return "".join(rng.choices("abc/_-=' $\"\\[]重み", k=rng.choice([0, 3, 12, 90])))


@pytest.mark.parametrize("width", [24, 41, 80])
def test_nothing_is_too_wide_and_nothing_is_lost(width):
    rng = random.Random(width)
    for _ in range(200):
        rows = [[random_word(rng) for _ in range(4)] for _ in range(3)]
        sentence = " ".join(rows[0])
        assert "".join(texts(Line(sentence), width)).replace(" ", "") == sentence.replace(" ", "")
        table = texts(Table(["1", "2", "3", "4"], rows, right_aligned=[1]), width)
        printed = "".join(table).replace(" ", "")
        assert all(cell.replace(" ", "") in printed for row in rows for cell in row)
        assert max(map(cell_len, [*table, *texts(Line(sentence), width)])) <= width


@pytest.mark.parametrize("width", [24, 41, 80])
def test_a_shell_reads_a_broken_command_as_its_words(width):
    rng = random.Random(width)
    words = [random_word(rng) for _ in range(200)]
    lines = texts(Command(["printf", r"%s\n", *words]), width)
    assert max(map(cell_len, lines)) <= width
    assert subprocess.check_output(["sh", "-c", "\n".join(lines)], text=True).splitlines() == words


def test_equal_values_are_merged_under_all_their_names():
    assert merge_alike({"a": [1], "b": [2], "c": [1]}) == {"a, c": [1], "b": [2]}
