"""The Python API. `load(model)` gives the pipeline of the model's task."""

from typing import TYPE_CHECKING

from mlxcel.core.lazy import exports

if TYPE_CHECKING:
    from mlxcel.tasks.chat.conversation import Conversation
    from mlxcel.tasks.chat.pipeline import ChatPipeline
    from mlxcel.tasks.generation.options import Options
    from mlxcel.tasks.generation.results import Completion, Delta, Stats, TokenLogprob
    from mlxcel.tasks.loading import load
    from mlxcel.tasks.planning import LoadOptions, MemoryEstimate, Plan
else:
    __getattr__ = exports(
        __name__,
        [
            "loading",
            "planning",
            "generation.results",
            "generation.options",
            "chat.conversation",
            "chat.pipeline",
        ],
    )

__all__ = [
    "ChatPipeline",
    "Completion",
    "Conversation",
    "Delta",
    "LoadOptions",
    "MemoryEstimate",
    "Options",
    "Plan",
    "Stats",
    "TokenLogprob",
    "load",
]
