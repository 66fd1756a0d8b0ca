import pytest

from tests.support import MLXCEL, SMOL
from tests.support.servers import server_process, server_thread


@pytest.fixture(scope="package")
def real(smol_folder):
    """`mlxcel serve` with SmolLM2."""
    with server_process(MLXCEL, "serve", "-m", SMOL, "--port", "0", "--ctx-size", "400") as served:
        yield served


@pytest.fixture
def inside(tiny_folder):
    """A server whose model the test can script, hold up or break."""
    with server_thread(tiny_folder) as served:
        yield served
