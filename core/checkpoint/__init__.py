"""Readers for safetensors folders and GGUF files."""
