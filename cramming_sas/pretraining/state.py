"""The trainer's position in a run. A checkpoint holds this and the train module's tensors."""

from dataclasses import dataclass, field
from typing import Self

from ..storage.schemas import JsonObject
from .divergence import DivergenceDetector

# The attribute that each key of state.json stores.
_STORED_FIELDS = {
    **{key: key for key in ("cursors", "step", "tokens", "seconds", "progress", "val_loss", "validated_at_tokens")},
    **{key: key for key in ("validated_at_progress", "skipped_steps", "rollbacks", "save_seconds", "devices")},
    "healthy_step": "rollback_step",
    "calm_step": "stable_step",
    "most_ranks": "max_world_size",
    "scaler": "grad_scaler",
    "kernel_error": "kernel_error",
}


@dataclass
class TrainerState:
    cursors: list[int]  # the sampler's position in each bucket
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    val_loss: float | None = None
    validated_at_tokens: int = 0
    validated_at_progress: float = 0.0
    skipped_steps: int = 0
    rollbacks: int = 0
    rollback_step: int = 0  # the checkpoint that a rollback restores
    stable_step: int = 0  # the latest checkpoint with a stable loss; the next such one makes it rollback_step
    save_seconds: float = 0.0
    devices: list[str] = field(default_factory=list)
    max_world_size: int = 1
    grad_scaler: JsonObject = field(default_factory=dict)
    kernel_error: str | None = None  # why the run has left backend=triton for good
    divergence_detector: DivergenceDetector = field(default_factory=DivergenceDetector)

    def state_dict(self) -> JsonObject:
        stored = {key: getattr(self, name) for key, name in _STORED_FIELDS.items()}
        return stored | {"watchdog": self.divergence_detector.state_dict()}

    @classmethod
    def from_state_dict(cls, stored: JsonObject) -> Self:
        detector = DivergenceDetector.from_state_dict(stored["watchdog"])
        values = {name: stored[key] for key, name in _STORED_FIELDS.items() if key in stored}
        return cls(**values, divergence_detector=detector)
