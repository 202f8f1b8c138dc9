"""Per-step metrics: metrics.jsonl, and the TensorBoard and Weights & Biases trackers."""

import importlib.util
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from ..config.schema import Settings, flatten_settings
from ..errors import UserError, summarize_error
from ..model import LanguageModel
from ..model.layers import Gain
from ..storage.documents import replace_non_finite
from ..storage.files import write_atomically
from ..storage.run_directory import RunDirectory
from ..storage.schemas import Gains, StepMetrics
from .models import get_blocks


class MetricsLogger:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.trackers: list[GeneralTracker] = []

    @contextmanager
    def start_trackers(self, names: Sequence[str], settings: Settings) -> Iterator[None]:
        with ExitStack() as stack:
            for name in names:
                self.trackers.append(tracker := self._build_tracker(name, settings))
                try:
                    tracker.start()
                except Exception as error:  # each service raises its own type for a missing login
                    raise UserError(f"Cannot start the tracker {name}: {summarize_error(error)}") from error
                stack.callback(tracker.finish)
            yield

    def log_metrics(self, metrics: StepMetrics) -> None:
        with self.run.metrics_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(replace_non_finite(metrics)) + "\n")
        for tracker in self.trackers:
            tracker.log({k: v for k, v in metrics.items() if k not in ("step", "gains")}, step=metrics["step"])

    def flush_metrics(self) -> None:
        with self.run.metrics_path.open("ab") as file:
            os.fsync(file.fileno())

    def truncate_metrics(self, last_step: int) -> None:
        """Drop the steps after a checkpoint, which a resumed run repeats, and any damaged lines."""
        path = self.run.metrics_path
        path.touch()
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as output, path.open("rb") as lines:
            output.writelines(line for line in lines if _parse_step(line) <= last_step)

    def _build_tracker(self, name: str, settings: Settings) -> GeneralTracker:
        if name == "tensorboard":
            return TensorBoardTracker("tensorboard", self.run.path)
        # The summary's id makes a resumed run continue the same W&B run.
        identity = {"name": self.run.path.name, "id": self.run.read_summary()["id"], "resume": "allow"}
        return WandBTracker("cramming-sas", dir=self.run.path, config=flatten_settings(settings), **identity)


def _parse_step(line: bytes) -> float:
    """Return infinity for a damaged line."""
    try:
        metrics = json.loads(line)
        is_complete = line.endswith(b"\n") and metrics.keys() >= StepMetrics.__required_keys__
        return float(metrics["step"]) if is_complete else math.inf
    except (ValueError, TypeError, AttributeError):
        return math.inf


def check_trackers_installed(settings: Settings) -> None:
    for name in settings.trackers:
        if not importlib.util.find_spec(name):
            raise UserError(f"trackers=[{name}] requires that package: pip install {name}")


def collect_gains(model: LanguageModel) -> Gains:
    """Return each trainable gain by layer, averaged over the heads, with None for a layer that lacks it."""
    gains: Gains = {}
    blocks = get_blocks(model)
    for layer, block in enumerate(blocks):
        for name, module in block.named_modules():
            if isinstance(module, Gain):
                by_layer = gains.setdefault(name.removeprefix("attention."), [None] * len(blocks))
                by_layer[layer] = round(module.weight.mean().item(), 5)
    return gains
