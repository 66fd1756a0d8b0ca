import numpy as np
import pytest

from mlxcel.core import Unsupported
from mlxcel.tasks import load
from tests.support.checkpoints import edit_json, oracle, oracle_logits, save_seeded
from tests.support.comparing import SEEDED_TOLERANCE, TOKENS, backends, error_of
from tests.support.gguf_export import export_gguf

SHAPES = {"qwen2": {}, "qwen3": {"head_dim": 32, "tie_word_embeddings": True}}


@pytest.fixture(params=SHAPES)
def folder(request, tmp_path):
    folder = save_seeded(tmp_path / "model", model_type=request.param, **SHAPES[request.param])
    published = {"rope_theta": 1e6, "rope_parameters": None, "layer_types": None}
    window_off = {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 0}
    edit_json(folder / "config.json", **published, **window_off)
    return folder


@backends
def test_both_formats_agree_with_transformers(folder, backend):
    expected = oracle_logits(oracle(folder), TOKENS)
    for path in (folder, export_gguf(folder, folder / "model.gguf", "F32")):
        assert error_of(path, backend, expected) < SEEDED_TOLERANCE[backend]

    edit_json(folder / "config.json", rope_theta=1e4)
    assert error_of(folder, backend, expected) > 1  # the wrong rotation would be noticed


@pytest.mark.peer
def test_llama_cpp_reads_the_gguf_layout_as_we_do(folder):
    from benchmarks.llama_cpp_peer import Peer

    path = export_gguf(folder, folder / "model.gguf", "F32")
    expected = np.array(Peer(path, 2, flash_attention=False).logits(TOKENS, outputs=len(TOKENS)))
    assert (
        error_of(path, "reference", expected) < SEEDED_TOLERANCE["cpu"]
    )  # its cache is halves too


@pytest.mark.parametrize(
    "change",
    [{"use_sliding_window": True}, {"layer_types": ["full_attention", "sliding_attention"]}],
)
def test_a_sliding_window_is_refused_by_name(folder, change):
    edit_json(folder / "config.json", **change)
    with pytest.raises(Unsupported, match=next(iter(change))):
        load(folder)
