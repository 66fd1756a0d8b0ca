"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from mlxcel.core import Checkpoint, Packer
from mlxcel.families.blocks.decoder import Transformer
from mlxcel.families.blocks.dense import DenseConfig, build_dense


def build(checkpoint: Checkpoint, packer: Packer) -> Transformer:
    config = checkpoint.config
    dense = DenseConfig.read(config, usual_context=2048)
    if config.get("sliding_window", int, 0) < dense.context_length:  # a wider one hides nothing
        config.require("sliding_window", 0)
    return build_dense(checkpoint, packer, dense, rotary_pairs=checkpoint.is_gguf)
