"""mlxcel arch"""

from typing import Any

from mlxcel.cli import flags
from mlxcel.cli.output import print_json, print_table
from mlxcel.core import Family, registry

# The JSON always has these keys, and each stands for the back end with this name.
_ACCELERATORS = {"metal": "mlx", "cuda": "cuda", "rocm": "rocm"}


def arch(as_json: flags.Json = False) -> None:
    """List the model families that this installation can run.

    Example: mlxcel arch --json
    """
    plugins = registry.installed()
    families = [family for _, family in sorted(plugins.families.items())]
    if as_json:
        from importlib.metadata import version

        print_json(
            {
                "mlxcel_version": version("mlxcel"),
                "runtime_kinds": sorted(plugins.tasks),
                "output_kinds": sorted({task.output for task in plugins.tasks.values()}),
                "families": [_describe(family, plugins) for family in families],
                "failed_plugins": plugins.failures,
            }
        )
        return
    backends = ", ".join(sorted(plugins.backends))
    rows = [("FAMILY", "TASK", "FORMATS", "BACK ENDS", "VERIFIED ON")]
    for family in families:
        kinds = {"safetensors": family.model_types, "GGUF": family.gguf_architectures}
        formats = ", ".join(kind for kind, names in kinds.items() if names)
        rows.append((family.name, family.task, formats, backends, family.verified_on or "nothing"))
    print_table(rows)


def _describe(family: Family, plugins: registry.Registry) -> dict[str, Any]:
    task = plugins.tasks.get(family.task)
    backends = {name: name for name in plugins.backends} | _ACCELERATORS
    return {
        "id": family.name,
        "display_name": family.display_name or family.name,
        "category": family.task,
        "model_types": family.model_types,
        "aliases": sorted(set(family.gguf_architectures) - set(family.model_types)),
        "runtimes": [task.name] if task else [],
        "modalities_in": task.inputs if task else [],
        "output": task.output if task else None,
        "backends": {
            key: "supported" if name in plugins.backends else "unsupported"
            for key, name in backends.items()
        },
        "tensor_parallel": False,
        "pipeline_parallel": False,
        "drafters": [],
        "kv_modes": ["fp16"],
        "verified_on": family.verified_on,
    }
