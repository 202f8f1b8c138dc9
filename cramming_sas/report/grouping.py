"""Deciding which results share a table row, and what distinguishes the rows."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ..storage.documents import flatten_dict
from ..storage.files import compute_fingerprint
from ..storage.result_schemas import TaskResult
from ..storage.schemas import JsonObject
from ..tasks.glue import GLUE_TASKS
from .results import RunResults, is_third_party, is_trained

# Results that differ in these are pooled across seeds, but not within one seed, where they are a sweep.
EXECUTION_FIELDS = "compiled", "micro_batch"
GLUE_SUITE = ""


@dataclass
class Group:
    key: JsonObject = field(default_factory=dict)  # what is equal among its results, the most descriptive first
    results: list[RunResults] = field(default_factory=list)
    identities: dict[object, object] = field(default_factory=dict)  # those of all its results

    def try_add(self, result: RunResults) -> bool:
        identities = _get_identities(result)
        if any(self.identities.get(name, value) != value for name, value in identities.items()):
            return False
        self.identities |= identities
        self.results.append(result)
        return True


def group_results(results: list[RunResults]) -> list[Group]:
    by_pretraining: dict[str, tuple[JsonObject, list[RunResults]]] = {}
    for result in sorted(results, key=_get_pooling_order):
        key = _get_pretraining_key(result)
        by_pretraining.setdefault(compute_fingerprint(key), (key, []))[1].append(result)
    return [group for key, members in by_pretraining.values() for group in _group_by_finetuning(key, members)]


def get_suite(task_name: str) -> str:
    """The tasks of a suite share their hyperparameters and seeds. GLUE is one suite, and so is each user's task."""
    return GLUE_SUITE if task_name in GLUE_TASKS else task_name


def _get_pretraining_key(result: RunResults) -> JsonObject:
    """Return what must be equal for pretrained models to share a row: everything but the seed."""
    if (run := result.summary) is None:
        return {"weights": result.finetuning["weights"]} if result.finetuning else {}
    key: JsonObject = {"block": run["block"], "step": run.get("checkpoint_step")}
    key |= {"size": run["size"], "recipe": run["recipe"]}
    # The sequence length precedes the batch sizes, which follow it.
    key["data.row_length"] = run["settings"]["data"]["row_length"]
    key |= {name: value for name, value in run["settings"].items() if name not in ("seed", "init")}
    key |= {name: run.get(name) for name in ("device", "device_count", "backend", "precision", "data_fingerprint")}
    if is_third_party(run):  # `init` determines the model, and these hold only placeholders
        del key["size"], key["model"]
    return flatten_dict(key | {"init": run["settings"]["init"]})


def _group_by_finetuning(pretraining_key: JsonObject, results: list[RunResults]) -> list[Group]:
    """Give a row to each value of the hyperparameters that vary within a suite. Suites may differ in the others."""
    variants: dict[str, list[JsonObject]] = defaultdict(list)
    for each in (each for result in results for each in result.task_results):
        variants[get_suite(each["task"])].append(each["settings"])
    varying_names = {suite: _find_varying_names(suite_variants) for suite, suite_variants in variants.items()}
    names = sorted({"protocol"}.union(*varying_names.values()))

    def get_variant(task_result: TaskResult) -> str | None:
        """Return None for a score that applies to every variant."""
        if is_trained(task_result) or varying_names[get_suite(task_result["task"])]:
            return str([task_result["settings"].get(name) for name in names])
        return None

    parts: dict[str | None, list[RunResults]] = defaultdict(list)
    for result in results:
        by_variant: dict[str | None, list[TaskResult]] = defaultdict(list)
        for each in result.task_results:
            by_variant[get_variant(each)].append(each)
        for variant, task_results in (by_variant or {None: []}).items():
            parts[variant].append(replace(result, task_results=task_results))

    shared_parts = parts.pop(None, [])
    pools = [_pool_results(variant_parts) for variant_parts in parts.values()]
    # A run without scores joins every row with its settings, so that a diverged or unscored seed is flagged.
    groups = [group for pool in pools for group in pool]
    leftovers = [part for part in shared_parts if not sum(group.try_add(part) for group in groups)]
    pools.append(_pool_results(leftovers))
    for pool in pools:
        for group in pool:
            group.key = pretraining_key | _describe_finetuning(group, names)
            group.key |= _describe_conflict(group) if len(pool) > 1 or (leftovers and groups) else {}
    return [group for pool in pools for group in pool]


def _find_varying_names(variants: list[JsonObject]) -> set[str]:
    first = variants[0]
    others = (variant for variant in variants if variant != first)
    return {name for other in others for name in first.keys() | other.keys() if first.get(name) != other.get(name)}


def _pool_results(results: list[RunResults]) -> list[Group]:
    groups: list[Group] = []
    for result in results:
        if not any(group.try_add(result) for group in groups):
            groups.append(Group())
            groups[-1].try_add(result)
    return groups


def _get_pooling_order(result: RunResults) -> tuple[object, ...]:
    """The fullest results come first, and equal data and execution are adjacent."""
    fingerprints = {each["task"]: each["data"]["fingerprint"] for each in result.task_results}
    return -len(fingerprints), sorted(fingerprints.items()), str(_get_execution(result))


def _get_execution(result: RunResults) -> JsonObject:
    return {name: result.summary.get(name) for name in EXECUTION_FIELDS} if result.summary else {}


def _get_identities(result: RunResults) -> dict[object, object]:
    """Results that disagree on one of these get separate rows: their data differs, or one would overwrite the other."""
    model_id = result.model_id
    identities: dict[object, object] = {}
    if result.summary:
        identities["execution", result.summary["settings"]["seed"]] = _get_execution(result)
    for each in result.task_results:
        definition = each.get("definition", {})
        max_length = definition.get("max_length") if "truncated_rows" in each else None  # otherwise it has no effect
        identities["data", each["task"]] = each["data"]["fingerprint"], definition.get("metrics"), max_length
        identities["scores", model_id, each["task"], each["seed"]] = each["metrics"]
    return identities


def _describe_finetuning(group: Group, shared_names: list[str]) -> JsonObject:
    """Return the first suite's hyperparameters as `glue.KEY`, and the other suites' as `glue.KEY (TASK)`."""
    task_results = [each for result in group.results for each in result.task_results]
    by_suite = {get_suite(each["task"]): each["settings"] for each in filter(is_trained, task_results)}
    by_suite = by_suite or {get_suite(each["task"]): each["settings"] for each in task_results}
    values = {}
    for index, (suite, settings) in enumerate(sorted(by_suite.items())):
        for name, value in settings.items():
            if index == 0 or name not in shared_names:
                values[f"glue.{name} ({suite})" if index else f"glue.{name}"] = value
    return values


def _describe_conflict(group: Group) -> JsonObject:
    """Return the values that may distinguish a group from another with its key."""
    first = group.results[0]
    arguments = {key: value for each in first.task_results for key, value in each.get("arguments", {}).items()}
    path = first.directory.path
    return arguments | _get_execution(first) | {"directory": path.resolve().name, "path": str(path)}
