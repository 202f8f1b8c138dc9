"""The model card of an exported model. It contains no local path, since it may be published."""

import jinja2
import yaml

from ..config.units import format_count, format_duration
from ..storage.documents import flatten_dict
from ..storage.result_schemas import ResultSummary
from ..storage.run_directory import RunDirectory
from .aggregation import aggregate_results
from .results import read_run
from .tables import escape_markdown, format_markdown


def render_model_card(run: RunDirectory, summary: ResultSummary) -> str:
    causal = summary["settings"]["model"]["causal"]
    status = "checkpoint" if "checkpoint_step" in summary else "finished"
    if "checkpoint_progress" in summary:
        status += f" at {summary['checkpoint_progress']:.0%} of the budget"
    hub_source = summary["source"] if summary["source_is_on_hub"] else None
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation" if causal else "fill-mask",
        "tags": ["cramming-sas", summary["block"]],
    }
    # Every value is escaped for Markdown, unless the template marks it as safe.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        finalize=lambda value: value if hasattr(value, "__html__") else escape_markdown(value),
        trim_blocks=True,
    )
    environment.filters |= {"count": format_count, "duration": format_duration}
    return environment.get_template("model_card.md.jinja").render(
        run=summary,
        causal=causal,
        status=status,
        hub_source=hub_source,
        metadata=yaml.safe_dump(metadata | ({"datasets": [hub_source]} if hub_source else {})),
        glue_table=run.list_task_result_paths() and format_markdown(aggregate_results([read_run(run)])),
        settings=flatten_dict(summary["settings"]),
    )
