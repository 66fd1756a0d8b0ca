"""Turns a GGUF decoder's tensors back into those of the Hugging Face checkpoint that it came from.

Families then need one weight map for both formats.
"""

import re
from dataclasses import replace

import numpy as np

from mlxcel.core.checkpoint.base import Checkpoint
from mlxcel.core.weights import Weight

_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def with_decoder_names(checkpoint: Checkpoint) -> Checkpoint:
    """A tensor with no counterpart keeps its name."""
    renamed = (replace(weight, name=_renamed(name)) for name, weight in checkpoint.weights.items())
    return replace(checkpoint, weights={weight.name: weight for weight in renamed})


def _renamed(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if module in _MODEL_NAMES:
        return f"{_MODEL_NAMES[module]}.{kind}"
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in _LAYER_NAMES:
        return f"model.layers.{match[1]}.{_LAYER_NAMES[match[2]]}.{kind}"
    return name


def with_rotary_halves(weight: Weight, head_dim: int) -> Weight:
    """GGUF's llama layout puts the two outputs that rotate together next to each other. `Rotary`
    wants them half a head apart."""
    pairs = np.arange(weight.shape[0]).reshape(-1, head_dim // 2, 2)
    return weight.reordered(pairs.transpose(0, 2, 1).ravel())
