"""Reading and writing typed documents, each tagged with a format name and version."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ..errors import CorruptFileError, UserError
from . import migrations
from .corpus_migrations import migrate_corpus_manifest
from .files import write_text_atomically
from .result_schemas import FinetuningManifest, TaskResult
from .schemas import CheckpointManifest, CorpusManifest, CorpusSize, JsonObject, RunSummary


@dataclass(frozen=True)
class DocumentFormat[T: Mapping[str, Any]]:
    name: str
    version: int
    migrate: Callable[[JsonObject], JsonObject] = dict
    required_keys: tuple[str, ...] = ()

    def add_header(self, document: T) -> T:
        return cast(T, {"format": self.name, "version": self.version, **document})

    def write(self, path: Path, document: T) -> T:
        """Return the document as stored."""
        stored = replace_non_finite(self.add_header(document))
        write_text_atomically(path, json.dumps(stored) + "\n")
        return stored

    def read(self, path: Path) -> T:
        try:
            return self.load(json.loads(path.read_bytes()), path)
        except ValueError as error:
            raise _make_corruption_error(path, str(error)) from None

    def load(self, stored: object, path: Path) -> T:
        """Check the header of a document parsed from `path`, and migrate it to the current version."""
        if not (isinstance(stored, dict) and stored.get("format") == self.name and type(stored.get("version")) is int):
            raise CorruptFileError(
                f"{path} is not a {self.name} file of cramming-sas. Choose another directory or, if it is a damaged "
                "one, remove it to recompute it."
            )
        if stored["version"] > self.version:
            raise UserError(f"{path} has format version {stored['version']}. Upgrade cramming-sas to open it.")
        try:
            document = migrations.migrate_code_hash(self.migrate(stored), path)
        except (KeyError, TypeError) as error:
            raise _make_corruption_error(path, f"missing or invalid field: {error}") from None
        if missing_keys := [key for key in self.required_keys if key not in document]:
            raise _make_corruption_error(path, f"missing field: '{missing_keys[0]}'")
        return cast(T, document | {"version": self.version})


def _make_corruption_error(path: Path, cause: str) -> CorruptFileError:
    return CorruptFileError(f"{path} is corrupt ({cause}). Restore it, or remove it to recompute it.")


CORPUS_MANIFEST = DocumentFormat[CorpusManifest]("corpus", 2, migrate_corpus_manifest, ("shards", "sources"))
CORPUS_SIZE = DocumentFormat[CorpusSize]("corpus_size", 1, required_keys=tuple(CorpusSize.__annotations__))
CHECKPOINT_MANIFEST = DocumentFormat[CheckpointManifest]("checkpoint", 2)
RUN_CONFIG = DocumentFormat[JsonObject]("run", 4, migrations.migrate_settings)
RUN_SUMMARY = DocumentFormat[RunSummary]("summary", 4, migrations.migrate_run_summary, ("status", "data_fingerprint"))
FINETUNING_MANIFEST = DocumentFormat[FinetuningManifest](
    "finetuning", 3, migrations.migrate_finetuning_manifest, ("name", "parameters", "weights", "glue")
)
TASK_RESULT = DocumentFormat[TaskResult](
    "score", 4, migrations.migrate_task_result, ("task", "seed", "status", "data", "metrics", "predictions")
)


def replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_dict(nested: Mapping[str, Any], prefix: str = "") -> JsonObject:
    flat: JsonObject = {}
    for key, value in nested.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def check_settings_match(stored: Mapping[str, Any], requested: Mapping[str, Any], directory: Path) -> None:
    old = flatten_dict(stored)
    new = flatten_dict(requested)
    # A document lacks the settings that were added after it, but has every option that its block was given.
    keys = [key for key in old | new if (key in old or ".block_options." in key) and old.get(key) != new.get(key)]
    changes = [f"\n  {key}: stored {old.get(key)}, requested {new.get(key)}" for key in keys]
    if changes:
        raise UserError(f"{directory} was created with other settings:{''.join(changes)}\nChoose another out=.")
