"""Filling in the settings that a document from an earlier release lacks."""

from .schemas import JsonObject

# For each setting added since 0.1.0, the value that reproduces the behaviour from before it existed. These are
# literals, so that the schema's defaults can change. Add an entry with each new setting that affects a result.
ADDED_SETTINGS: dict[str, JsonObject] = {
    "model": {"neighbours": 0, "mlp_width": None, "qk_norm": False, "code_hash": None},
    "train": {"lr_hold": 0.0, "muon_factor": 0.0, "muon_iterations": 5, "detection_weight": 0.0},
    "glue": {
        "pooling": "first",
        "label_order": None,
        "protocol": "cramming",
        "search_lrs": None,
        "search_epochs": None,
    },
}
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


def _migrate_section(name: str, section: JsonObject) -> JsonObject:
    return section | {key: value for key, value in ADDED_SETTINGS[name].items() if key not in section}
