"""Registers the built-in families."""

from collections.abc import Callable

from mlxcel.core import Family, deferred, hookimpl


@hookimpl
def mlxcel_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="llama",
            display_name="Llama",
            task="chat",
            build=deferred("mlxcel.families.llama:build"),
            model_types=("llama",),
            gguf_architectures=("llama",),
            verified_on="real weights (SmolLM2); rotary scalings on seeded checkpoints",
        )
    )
    for name in ("qwen2", "qwen3"):
        register(
            Family(
                name=name,
                display_name=name.capitalize(),
                task="chat",
                build=deferred(f"mlxcel.families.qwen:build_{name}"),
                model_types=(name,),
                gguf_architectures=(name,),
                verified_on="seeded checkpoints",
            )
        )
