"""dtx init."""

import json

import jsonschema
import pytest
import yaml

from tests.report_support import spec_file, transformer
from tests.support import dtx


@pytest.mark.parametrize("mesh", ["data=4", "model=2", "x=2,y=3"])
def test_the_starter_is_valid_with_every_entry_uncommented(tmp_path, capsys, mesh):
    schema = json.loads(dtx(capsys, "schema", "spec")[1])
    starter = dtx(capsys, "init", transformer(), "--mesh", mesh, "--shape", "tokens=?,16")[1]
    for text in (starter, starter.replace("\n  # ", "\n  ")):
        jsonschema.validate(yaml.safe_load(text), schema)
        assert dtx(capsys, "inspect", "layouts", transformer(), "--spec", spec_file(tmp_path, text))[0] == 0
    assert yaml.safe_load(starter)["shapes"] == {"tokens": [None, 16]}
    assert bool(yaml.safe_load(starter)["variables"]) == (mesh != "data=4")
