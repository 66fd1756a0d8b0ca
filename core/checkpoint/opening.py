"""Opens a checkpoint of either format. Only headers are read."""

from pathlib import Path

from mlxcel.core.checkpoint.base import Checkpoint
from mlxcel.core.checkpoint.gguf import open_gguf
from mlxcel.core.checkpoint.safetensors import open_folder


def open_checkpoint(path: Path) -> Checkpoint:
    return open_folder(path) if path.is_dir() else open_gguf(path)
