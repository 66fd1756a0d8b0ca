import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
MLXCEL = str(Path(sys.executable).with_name("mlxcel"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
