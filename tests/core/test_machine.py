import os
import subprocess
import sys

import psutil
import pytest

from mlxcel.core import InvalidRequest, machine
from mlxcel.core.sizes import parse_size


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with 64 cores of two threads, and these files under /sys/fs/cgroup."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 128 if logical else 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128), raising=False)

    def make(membership, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (named | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return make


V1 = "3:cpu,cpuacct:/docker/abc"


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_pitfall_60_threads_follow_the_quota(host, membership, files, threads):
    assert machine.default_threads(host(membership, files)) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_pitfall_60_a_loaded_model_stays_within_the_allowed_cores(tiny_folder):
    program = (
        "import os, sys; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from mlxcel.tasks import load; model = load(sys.argv[1]);"
        "model.generate('a', max_tokens=2); print(model.backend);"
        "print(len(os.listdir('/proc/self/task')))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tiny_folder], text=True)
    assert output.endswith(", 1 thread)\n2\n")  # the main thread and the executor


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"},
        ),
    ],
)
def test_memory_follows_the_limit(host, membership, files):
    assert machine.available_memory(host(membership, files)) == 4000


def test_sizes():
    texts = ["512", "1.5GB", "2 mb", "1KiB", "3G"]
    assert [parse_size(text, "--x") for text in texts] == [
        512,
        15 * 10**8,
        2 * 10**6,
        1024,
        3 * 10**9,
    ]
    with pytest.raises(InvalidRequest, match="--x must be a size"):
        parse_size("1,5GB", "--x")
