"""Expanding `tasks=[a.yaml,b.yaml]` into the settings of each task."""

from pathlib import Path

from ..errors import UserError
from ..storage.schemas import JsonObject
from .finetuning_schema import TASK_DATA_KEYS
from .loading import get_explicit_values, resolve_settings
from .presets import read_settings_file
from .reference import describe_schema
from .schema import Settings


def list_task_settings(settings: Settings) -> list[Settings]:
    """Return settings for each file in `tasks`, after those for `glue.tasks` and `task.*` if they select anything.

    Explicit values override a file's. If they name data, their `task.*` values are a further task, or complete the
    files that name none.
    """
    if not settings.tasks:
        return [settings]
    explicit = get_explicit_values(settings) | {"tasks": None}
    without_task = {key: value for key, value in explicit.items() if not key.startswith("task.")}
    files = {name: _read_task_file(Path(name).expanduser()) for name in settings.tasks}
    has_own_task = _has_data(explicit) and all(map(_has_data, files.values()))
    expanded = []
    if has_own_task or settings.glue.tasks:
        expanded.append(resolve_settings(explicit if has_own_task else without_task))
    for name, values in files.items():
        overrides = without_task if _has_data(explicit) and _has_data(values) else explicit
        if not _has_data(values | overrides):
            raise UserError(f"{name} in tasks= names no data. Add task.train_file or task.validation_file to it.")
        try:
            expanded.append(resolve_settings(values | overrides | {"glue.tasks": []}))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    names = [each.task.name for each in expanded if each.task.name]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two of the tasks are named '{duplicates[0]}'. Set task.name in each file of tasks=.")
    return expanded


def _has_data(values: JsonObject) -> bool:
    return any(map(values.get, TASK_DATA_KEYS))


def _read_task_file(path: Path) -> JsonObject:
    """A key may omit its `task.` prefix."""
    values = {"task.name": path.stem}
    for key, value in read_settings_file(path).items():
        key = f"task.{key}" if f"task.{key}" in describe_schema() else key
        if not key.startswith(("task.", "glue.")) or key == "glue.tasks":
            raise UserError(f"{path} in tasks= cannot set {key}. It takes the task.* and glue.* settings of one task.")
        values[key] = _locate_data(str(value), path) if key in TASK_DATA_KEYS and value else value
    return values


def _locate_data(name: str, task_path: Path) -> str:
    """A relative path may start at the task file's directory or at the working directory, but not at both."""
    path = Path(name).expanduser()
    sibling = task_path.parent / path
    if sibling.exists() and path.exists() and not sibling.samefile(path):
        raise UserError(f"{name} in {task_path} could be {sibling} or {path.resolve()}. Write an absolute path.")
    return str(sibling) if sibling.exists() and not path.exists() else name
