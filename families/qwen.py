"""Qwen2 and Qwen2.5 are Llama with biases on Q, K and V. Qwen3 normalizes each head instead."""

from mlxcel.core import Checkpoint, Config, Packer
from mlxcel.families.blocks.decoder import Transformer
from mlxcel.families.blocks.dense import DenseConfig, build_dense


def build_qwen2(checkpoint: Checkpoint, packer: Packer) -> Transformer:
    return build_dense(checkpoint, packer, _read(checkpoint.config))


def build_qwen3(checkpoint: Checkpoint, packer: Packer) -> Transformer:
    return build_dense(checkpoint, packer, _read(checkpoint.config), head_norms=True)


def _read(config: Config) -> DenseConfig:
    dense = DenseConfig.read(config, usual_context=32768)
    # Published checkpoints give a sliding_window, and turn it off here.
    config.require("use_sliding_window", False)
    config.require("layer_types", ["full_attention"] * len(config.get("layer_types", list, [])))
    return dense
