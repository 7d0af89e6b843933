import pytest

from tests.server.support import export_signatures, serving
from tests.support.runtime import expand


@pytest.fixture(scope="session")
def many_signatures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signatures")
    return expand(export_signatures(folder / "model"), folder / "out", mesh="d=2")


@pytest.fixture(scope="module")
def server(many_signatures):
    with serving(many_signatures, "--max-request-size", "1MiB") as running:
        yield running
