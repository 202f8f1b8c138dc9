"""Filling in the settings that a document from an earlier release lacks."""

import contextlib
import itertools
import json
from pathlib import Path

from .code_hash import compute_code_hash
from .schemas import JsonObject

# For each setting added since 0.1.0, the value that reproduces the behaviour from before it existed. These are
# literals, so that the schema's defaults can change. Add an entry with each new setting that affects a result.
ADDED_SETTINGS: dict[str, JsonObject] = {
    "model": {"neighbours": 0, "mlp_width": None, "qk_norm": False, "code_hash": None, "block_options": {}},
    "train": {"lr_hold": 0.0, "muon_factor": 0.0, "muon_iterations": 5, "detection_weight": 0.0},
    "glue": {
        "pooling": "first",
        "label_order": None,
        "protocol": "cramming",
        "search_lrs": None,
        "search_epochs": None,
    },
}
MAX_DOCUMENT_DEPTH = 4  # RUN/finetuning/NAME/glue/model.json
_ORIGINAL_BACKEND: JsonObject = {"backend": "torch"}


def migrate_settings(settings: JsonObject) -> JsonObject:
    return settings | {name: _migrate_section(name, settings[name]) for name in ADDED_SETTINGS if name in settings}


def migrate_run_summary(summary: JsonObject) -> JsonObject:
    return _ORIGINAL_BACKEND | summary | {"settings": migrate_settings(summary["settings"])}


def migrate_finetuning_manifest(manifest: JsonObject) -> JsonObject:
    summary = manifest["pretraining"]
    return migrate_settings(manifest) | {"pretraining": summary and migrate_run_summary(summary)}


def migrate_task_result(result: JsonObject) -> JsonObject:
    return _ORIGINAL_BACKEND | result | {"settings": _migrate_section("glue", result["settings"])}


def migrate_model_config(config: JsonObject) -> JsonObject:
    """Up to 0.3.0, `code_hash` was a hash of the text. Code that this Python cannot parse keeps its stored hash."""
    config = ADDED_SETTINGS["model"] | config
    if config.get("block_code"):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            config["code_hash"] = compute_code_hash(config["block_class"], dict(config["block_code"]))
    return config


def migrate_code_hash(document: JsonObject, path: Path) -> JsonObject:
    """Update the `model.code_hash` of the document at `path`, from the code that its run stores with that hash."""
    summary = document.get("pretraining") or document
    model = (summary.get("settings") or summary).get("model")
    if not (isinstance(model, dict) and model.get("code_hash")):
        return document
    for directory, name in itertools.product(path.absolute().parents[:MAX_DOCUMENT_DEPTH], ("template", "model", ".")):
        with contextlib.suppress(OSError, ValueError):
            config = json.loads((directory / name / "config.json").read_bytes())
            if config.get("code_hash") == model["code_hash"]:
                model["code_hash"] = migrate_model_config(config)["code_hash"]
                break
    return document


def _migrate_section(name: str, section: JsonObject) -> JsonObject:
    return section | {key: value for key, value in ADDED_SETTINGS[name].items() if key not in section}
