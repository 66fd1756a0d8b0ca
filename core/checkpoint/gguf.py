"""A GGUF model, in one file or several, with its settings respelled as in config.json."""

from pathlib import Path
from typing import Any

from mlxcel.core.checkpoint.base import Checkpoint, TextFormat
from mlxcel.core.checkpoint.files import gguf_parts
from mlxcel.core.checkpoint.gguf_header import read_gguf
from mlxcel.core.config import Config
from mlxcel.core.errors import CheckpointError

# GGUF's keys follow the architecture's name, as in llama.block_count.
_MODEL_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base": "rope_theta",
}
_ROPE_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}


def open_gguf(path: Path) -> Checkpoint:
    first, *others = (path.with_name(name) for name in gguf_parts(path.name))
    metadata, weights = read_gguf(first)
    if (parts := metadata.get("split.count", int, 1)) > 1 + len(others):
        raise CheckpointError(
            f"{path} is one of {parts} parts; keep them in one folder, with their names ending "
            f"in -00001-of-{parts:05}.gguf and so on"
        )
    for other in others:
        weights |= read_gguf(other)[1]

    architecture = metadata.get("general.architecture", str)
    metadata.require(f"{architecture}.attention.causal", True)
    config = dict(metadata.values) | _respelled(metadata, architecture, _MODEL_KEYS)
    config["rope_scaling"] = _rope_scaling(metadata, architecture)
    config["tie_word_embeddings"] = "output.weight" not in weights
    if table := weights.get("token_embd.weight"):
        config["vocab_size"] = table.rows

    def text_format() -> TextFormat:
        from mlxcel.core.checkpoint.gguf_text import gguf_text_format

        return gguf_text_format(metadata)

    return Checkpoint(
        path=first,
        is_gguf=True,
        architecture=architecture,
        config=Config(metadata.source, config),
        weights=weights,
        text_format=text_format,
    )


def _respelled(metadata: Config, architecture: str, names: dict[str, str]) -> dict[str, Any]:
    keys = {f"{architecture}.{key}": name for key, name in names.items()}
    return {name: metadata.values[key] for key, name in keys.items() if key in metadata}


def _rope_scaling(metadata: Config, architecture: str) -> dict[str, Any]:
    metadata.require(f"{architecture}.rope.scaling.attn_factor", 1)
    metadata.require(f"{architecture}.rope.scaling.yarn_attn_factor", 1)
    metadata.require(f"{architecture}.rope.scaling.yarn_ext_factor", 1, -1)
    metadata.require(f"{architecture}.rope.scaling.yarn_log_multiplier", 0)
    metadata.require(f"{architecture}.rope.scaling.alpha", 0)
    scaling = {"rope_type": "linear"} | _respelled(metadata, architecture, _ROPE_KEYS)
    unscaled = scaling["rope_type"] == "none" or (
        scaling["rope_type"] == "linear" and not scaling.get("factor")
    )
    return {} if unscaled else scaling
