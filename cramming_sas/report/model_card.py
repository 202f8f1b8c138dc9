"""The model card of an exported model. It contains no local path, since it may be published."""

from typing import Any, NamedTuple

import jinja2
import yaml

from ..config.schema import THIRD_PARTY_BLOCK
from ..config.units import format_count, format_duration
from ..storage.documents import FINETUNING_MANIFEST, flatten_dict
from ..storage.hub import is_hub_name
from ..storage.model_sources import ModelSource, read_kept_result
from ..storage.run_directory import RunDirectory
from .aggregation import aggregate_results
from .results import read_run
from .tables import escape_markdown, format_markdown


class ModelDescription(NamedTuple):
    """What a model's own files state."""

    file_format: str  # safetensors, onnx or onnx-int8
    parameter_count: int
    weights_fingerprint: str
    is_sas_model: bool
    has_custom_block: bool
    pipeline_tag: str
    task_type: str | None = None  # None for a model without a task
    task_name: str | None = None
    text_columns: list[str] | None = None
    labels: tuple[str, ...] = ()
    max_length: int | None = None
    metrics: dict[str, dict[str, float | None]] | None = None  # by split, then by name


class OnnxDescription(NamedTuple):
    input_names: list[str]
    output_name: str
    verified_shapes: list[tuple[int, int]]
    relative_error: float
    agreement: str | None  # of int8 with float32, as a sentence


def render_model_card(source: ModelSource, model: ModelDescription) -> str:
    """A run or a checkpoint gets its pretraining, and a model that is kept in a run also gets its fine-tuning."""
    summary = source.summary
    base_model = None
    if result := read_kept_result(source):
        model = model._replace(task_name=result["task"], metrics=result["metrics"])
        if (manifest_path := RunDirectory(source.path.resolve().parents[2]).finetuning_manifest_path).exists():
            manifest = FINETUNING_MANIFEST.read(manifest_path)
            summary = manifest["pretraining"]
            base_model = manifest["name"] if not summary and is_hub_name(manifest["name"]) else None
    elif not source.path.exists():
        base_model = source.path.as_posix()
    origin = summary.get("origin") if summary and summary["settings"]["model"]["block"] == THIRD_PARTY_BLOCK else None
    if origin and is_hub_name(origin["name"]):
        base_model = origin["name"]

    hub_dataset = summary["source"] if summary and summary["source_is_on_hub"] else None
    library_name = "sentence-transformers" if model.task_type == "embedding" else "transformers"
    metadata = {
        "library_name": library_name if model.file_format == "safetensors" else "onnx",
        "pipeline_tag": model.pipeline_tag,
        "tags": ["cramming-sas", *([summary["block"]] if summary else [])],
        "datasets": hub_dataset and [hub_dataset],
        "base_model": base_model,
    }
    has_scores = source.run and source.run.list_task_result_paths()
    return _render_template(
        "model_card.md.jinja",
        metadata=yaml.safe_dump({key: value for key, value in metadata.items() if value}),
        model=model,
        base_model=base_model,
        result=result,
        run=summary,
        hub_dataset=hub_dataset,
        score_table=source.run and has_scores and format_markdown(aggregate_results([read_run(source.run)])),
        settings=flatten_dict(
            {**(summary["settings"] if summary else {}), "glue": result["settings"] if result else {}}
        ),
    )


def render_onnx_section(onnx: OnnxDescription, max_length: int) -> str:
    return _render_template("onnx_section.md.jinja", onnx=onnx, max_length=max_length)


def _render_template(name: str, **values: Any) -> str:
    """Every value is escaped for Markdown, unless the template marks it as safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        finalize=lambda value: value if hasattr(value, "__html__") else escape_markdown(value),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"count": format_count, "duration": format_duration}
    return environment.get_template(name).render(values)
