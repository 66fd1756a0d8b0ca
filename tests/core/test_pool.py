import threading
from pathlib import Path

import pytest

from mlxcel.core.pool import ModelPool


def test_a_model_loads_once_however_many_ask():
    release, loads = threading.Event(), []
    pool = ModelPool(lambda name, path: (loads.append(name), release.wait(), name)[-1])
    waiting = [pool.get("a", Path("a")) for _ in range(5)]
    assert not waiting[0].cancel()
    assert pool.loaded() == []
    release.set()
    assert [model.result() for model in waiting] == ["a"] * 5
    assert loads == pool.loaded() == ["a"]


def test_a_failed_load_is_tried_again():
    results = []
    pool = ModelPool(lambda name, path: results.pop())
    with pytest.raises(IndexError):
        pool.get("a", Path("a")).result()
    results.append("model")
    assert pool.get("a", Path("a")).result() == "model"
