import os
import subprocess

import pytest

from tests.support import MLXCEL


@pytest.fixture
def mlxcel():
    """Runs the real command, and checks its exit status."""

    def run(*arguments, status=0, stdin=b"", cwd=None):
        command = [MLXCEL, *map(os.fspath, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, cwd=cwd)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
