"""Registers the built-in tasks."""

from collections.abc import Callable

from mlxcel.core import Task, deferred, hookimpl


@hookimpl
def mlxcel_tasks(register: Callable[[Task], None]) -> None:
    register(
        Task(
            name="chat",
            plan=deferred("mlxcel.tasks.chat.plan:ChatPlan"),
            default_model="HuggingFaceTB/SmolLM2-360M-Instruct",
        )
    )
