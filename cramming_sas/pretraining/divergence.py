"""Distinguishing divergence from a loss spike, a skipped step or harder data."""

import math
from dataclasses import dataclass
from typing import Self

from ..storage.schemas import JsonObject

MAX_CONSECUTIVE_SPIKE_STEPS = 20
SPIKE_THRESHOLD = 1.0  # nats above the best smoothed loss
EMA_DECAY = 0.9
# The smoothed loss has risen if it exceeds its best by MIN_RISE, plus what a batch of this few predictions explains.
MIN_RISE = 0.25
RISE_NOISE = 3.5
# A validation loss this close to the unigram loss means that the model ignores the context. A training loss is
# noisier, and depends on the curriculum.
UNIGRAM_VALIDATION_MARGIN = 0.15
UNIGRAM_TRAINING_MARGIN = 0.5
# A run whose loss rose before it had passed the unigram loss has this many steps to recover.
RECOVERY_STEPS = 1000
# The attribute that each key in state.json stores.
_STORED_FIELDS = {
    "smoothed": "ema_loss",
    "best": "best_loss",
    "best_validation": "best_val_loss",
    "high_steps": "spike_steps",
    "failed_steps": "non_finite_steps",
    "has_risen": "has_risen",
}


@dataclass
class DivergenceDetector:
    ema_loss: float | None = None
    best_loss: float | None = None
    best_val_loss: float | None = None
    spike_steps: int = 0  # consecutive steps above the spike threshold, or non-finite
    non_finite_steps: int = 0  # consecutive steps with a non-finite loss or gradient
    has_risen: bool = False  # whether the smoothed loss has ever risen by more than noise

    def record_loss(self, loss: float, is_non_finite: bool, prediction_count: float) -> None:
        is_spike = is_non_finite or (self.best_loss is not None and loss > self.best_loss + SPIKE_THRESHOLD)
        self.spike_steps = self.spike_steps + 1 if is_spike else 0
        self.non_finite_steps = self.non_finite_steps + 1 if is_non_finite else 0
        if not is_non_finite:
            self.ema_loss = loss if self.ema_loss is None else EMA_DECAY * self.ema_loss + (1 - EMA_DECAY) * loss
            self.best_loss = self.ema_loss if self.best_loss is None else min(self.best_loss, self.ema_loss)
            self.has_risen |= self.ema_loss > self.best_loss + MIN_RISE + RISE_NOISE / math.sqrt(prediction_count)

    @property
    def is_loss_stable(self) -> bool:
        return self.spike_steps == 0

    @property
    def is_spike_persistent(self) -> bool:
        return self.spike_steps >= MAX_CONSECUTIVE_SPIKE_STEPS

    @property
    def is_persistently_non_finite(self) -> bool:
        return self.non_finite_steps >= MAX_CONSECUTIVE_SPIKE_STEPS

    def check_divergence(
        self, val_loss: float, uniform_loss: float, unigram_loss: float, step: int, is_final: bool
    ) -> str | None:
        """Return the cause of divergence, or None.

        Both losses must have risen: the training loss alone rises when the curriculum reaches harder sequences, and
        the validation loss alone rises when the model overfits a small corpus.
        """
        best_val_loss = uniform_loss if self.best_val_loss is None else self.best_val_loss
        if not math.isfinite(val_loss):
            return "the validation loss is not finite"
        if self.is_persistently_non_finite:
            return f"the loss or its gradient was not finite for {self.non_finite_steps} consecutive steps"
        if is_final and self.best_loss is None:
            return "no step had a finite loss and gradient"
        if self._has_collapsed(val_loss, unigram_loss, is_conclusive=is_final or step >= RECOVERY_STEPS):
            return (
                f"the training loss rose from {self.best_loss:.2f}, and the validation loss of {val_loss:.2f} is no "
                f"better than predicting token frequencies ({unigram_loss:.2f})"
            )
        has_spike = self.is_spike_persistent or (is_final and not self.is_loss_stable)
        has_spike |= is_final and self.has_risen and self._get_rise() > SPIKE_THRESHOLD / 2
        if has_spike and val_loss > best_val_loss + SPIKE_THRESHOLD / 2:
            return f"the validation loss rose from {best_val_loss:.2f} to {val_loss:.2f}"
        if self.is_spike_persistent:
            self.best_loss = self.ema_loss
            self.spike_steps = 0
        self.best_val_loss = min(best_val_loss, val_loss)
        return None

    def _get_rise(self) -> float:
        return 0.0 if self.ema_loss is None or self.best_loss is None else self.ema_loss - self.best_loss

    def _has_collapsed(self, val_loss: float, unigram_loss: float, is_conclusive: bool) -> bool:
        """A budget that is too short to learn also ends above the unigram loss, but its loss has never risen."""
        if not self.has_risen or self.ema_loss is None or self.best_loss is None:
            return False
        threshold = unigram_loss - UNIGRAM_TRAINING_MARGIN
        is_uninformed = val_loss > unigram_loss - UNIGRAM_VALIDATION_MARGIN and self.ema_loss > threshold
        return is_uninformed and (is_conclusive or (self.best_loss < threshold and self._get_rise() > MIN_RISE))

    def state_dict(self) -> JsonObject:
        return {key: getattr(self, name) for key, name in _STORED_FIELDS.items()}

    @classmethod
    def from_state_dict(cls, stored: JsonObject) -> Self:
        return cls(**{name: stored[key] for key, name in _STORED_FIELDS.items() if key in stored})
