"""The list of passes, and what DTX_DUMP_DIR and DTX_VERIFY_EACH do after each."""

import inspect
from pathlib import Path

import pytest
import tensorflow as tf

import dtx
from dtx import passes
from dtx.ir.instrumentation import after_pass
from dtx.ir.verifier import Malformed
from dtx.passes.pipeline import PIPELINE, Phase
from tests.passes.support import rewritten, text
from tests.support import export

PASSES = list(dict.fromkeys(run for _, run in PIPELINE))
FOLDED = """
    graph(x: float32[x[0], 3])
      rows: float32[] = Const(3.0)
      mul: float32[x[0], 3] = Mul(x, rows)
      Identity: float32[x[0], 3] = Identity(mul)
      Identity_1: float32[x[0], 3] = Identity(Identity)
      return Identity_1
"""


@pytest.mark.parametrize("run", PASSES, ids=lambda run: run.__name__)
def test_each_pass_has_a_file_an_example_and_a_test(run):
    file = Path(inspect.getfile(run))
    assert file.stem == run.__name__
    assert "->" in inspect.getmodule(run).__doc__, "show a graph before and after, with -> between"
    folder = Path(__file__).parent / file.parent.relative_to(Path(passes.__file__).parent)
    assert (folder / f"test_{file.name}").exists()


def test_no_pass_is_left_out_of_the_pipeline():
    files = Path(passes.__file__).parent.rglob("*.py")
    defined = {file.stem for file in files if f"def {file.stem}(function:" in file.read_text()}
    assert defined == {run.__name__ for run in PASSES}


def test_the_list_is_in_the_order_of_the_phases():
    phases = [phase for phase, _ in PIPELINE]
    assert phases == sorted(phases, key=list(Phase).index)


def test_the_text_after_each_pass_is_dumped(tmp_path, monkeypatch):
    def function(x):
        return x * tf.cast(tf.shape(x)[1], tf.float32, "rows")

    monkeypatch.setenv("DTX_DUMP_DIR", str(tmp_path / "dumps"))
    dtx.analyze(export(tmp_path, function, {"x": [None, 3]}), mesh="data=2")

    folder = tmp_path / "dumps" / "run-1" / "serving_default"
    dumps = {file.name: file.read_text() for file in sorted(folder.iterdir())}
    names = [*(run.__name__ for _, run in PIPELINE), "partition", "schedule"]
    assert list(dumps) == [f"{number:02}-{name}.txt" for number, name in enumerate(names, 1)]
    first, *_, last_graph, _, last_program = dumps.values()
    assert "= Shape(" in first
    assert last_graph.strip() == text(FOLDED)
    assert "[data, null] = Mul(" in last_program


def test_a_dump_replaces_nothing_and_stays_in_its_folder(tmp_path, monkeypatch):
    earlier = tmp_path / "dumps" / "run-1" / "mine.txt"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("mine")
    monkeypatch.setenv("DTX_DUMP_DIR", str(tmp_path / "dumps"))

    after_pass("fold", "../..", lambda: ["x\x1b[31m"], lambda: None)

    written = tmp_path / "dumps" / "run-2" / "%2E%2E%2F%2E%2E" / "01-fold.txt"
    assert {*tmp_path.rglob("*.txt")} == {earlier, written}
    assert written.read_text() == "x\\x1b[31m\n"


def test_a_dump_folder_that_cannot_be_made_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DTX_DUMP_DIR", str(tmp_path / "file"))
    with pytest.raises(dtx.InputError, match=r"cannot write to DTX_DUMP_DIR.*unset"):
        after_pass("fold", "serving_default", list, lambda: None)


def test_a_pass_that_does_not_invalidate_shapes_is_caught():
    def forgetful(function, context):
        function.graph.nodes[0].op = "Exp"

    before = """
        graph(x: float32[4])
          y: float32 = Neg(x)
          return y
    """
    with pytest.raises(Malformed, match=r"has not called context\.invalidate_shapes"):
        rewritten(forgetful, before, shapes=True)


def test_the_verifier_blames_the_pass_that_it_follows():
    def verify():
        raise Malformed("broken")

    with pytest.raises(Malformed, match="after the pass fold"):
        after_pass("fold", "serving_default", list, verify)
