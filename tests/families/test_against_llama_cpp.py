"""On files that llama.cpp quantized, beside llama.cpp itself."""

import math

import numpy as np
import pytest

from mlxcel.tasks import load
from tests.support.driving import teacher_forced
from tests.support.gguf_export import export_gguf

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def llama_cpp():
    from benchmarks import llama_cpp_peer

    return llama_cpp_peer


def test_perplexity_is_within_one_percent(llama_cpp, wikitext):
    """As llama-perplexity measures it: the second half of each window is scored."""
    path = llama_cpp.q4_k_m()
    ours, peer = load(path), llama_cpp.Peer(path, 2, flash_attention=True)
    tokens = ours.tokenize(wikitext[:60_000])[: 20 * 512]
    assert tokens == peer.tokenize(wikitext[:60_000])[: 20 * 512]

    our_scores, their_scores = [], []
    for window in np.reshape(tokens, (20, 512)).tolist():
        scored = ours.generate(window, max_tokens=0, score_prompt=True).prompt_logprobs
        our_scores += [token.logprob for token in scored[256:]]
        logits = peer.logits(window, outputs=256)[:-1].astype(np.float64)
        their_scores += list(logits[range(255), window[257:]] - np.log(np.exp(logits).sum(1)))
    found, expected = (math.exp(-np.mean(scores)) for scores in (our_scores, their_scores))
    print(f"perplexity: mlxcel {found:.4f}, llama.cpp {expected:.4f}")
    assert abs(found / expected - 1) < 0.01


@pytest.mark.parametrize(
    "kind",
    [
        "Q2_K",
        "Q3_K_M",
        "Q4_0",
        "Q4_1",
        "Q4_K_M",
        "Q5_0",
        "Q5_1",
        "Q5_K_M",
        "Q6_K",
        "Q8_0",
        "IQ4_NL",
    ],
)
def test_each_quantization_gives_the_same_logits(llama_cpp, tmp_path, kind):
    """llama.cpp and `cpu` each round activations in their own way. `reference` does not."""
    from tests.support.checkpoints import save_seeded

    folder = save_seeded(tmp_path / "model", hidden_size=256, intermediate_size=512)
    source = export_gguf(folder, tmp_path / "f16.gguf")
    path = llama_cpp.quantize(source, tmp_path / "model.gguf", kind)
    tokens = list(range(100))
    exact = teacher_forced(load(path, backend="reference"), tokens)
    peer = llama_cpp.Peer(path, 2, flash_attention=False, context=256)
    for rounded in (peer.logits(tokens, outputs=100), teacher_forced(load(path), tokens)):
        assert np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)
