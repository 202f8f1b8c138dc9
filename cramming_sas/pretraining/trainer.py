"""The training loop: resume, then step, validate and checkpoint until the budget is spent."""

import dataclasses
import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from ..config.units import format_count, format_duration, parse_amount
from ..console import ProgressCallback, show_progress
from ..corpus.dataset import Corpus
from ..corpus.loading.sampler import BatchIndices, CurriculumSampler
from ..corpus.loading.unigram import compute_unigram_loss
from ..corpus.loading.verification import ShardVerifier
from ..errors import Diverged, Interrupted, UserError
from ..runtime.signals import defer_stop_signals
from ..storage.files import remove_atomically, write_atomically
from ..storage.schemas import RunStatus, RunSummary, StepMetrics
from .budget import Budget
from .checkpoints import CheckpointManager
from .metrics import MetricsLogger, collect_gains
from .models import save_model
from .schedules import compute_batch_size, compute_learning_rate
from .state import TrainerState
from .train_module import SecondsPerSequence, TrainModule

logger = logging.getLogger(__name__)

MAX_ROLLBACKS = 1
MAX_ROLLBACK_FRACTION = 0.5
VALIDATIONS_PER_RUN = 50
GAIN_LOGS_PER_RUN = 100
# Training tokens per validation token, at least. This keeps validation near 2% of a short run's time.
MIN_TRAINING_TO_VALIDATION_RATIO = 16
# How long the first step waits for the checksums. A larger corpus is verified during training.
VERIFICATION_TIMEOUT_SECONDS = 1.0


class KernelMismatch(Exception):
    """The kernels no longer compute what the modules do, as when their float16 hidden states overflow."""


class Trainer:
    def __init__(
        self, train_module: TrainModule, corpus: Corpus, metrics_logger: MetricsLogger, timings: SecondsPerSequence
    ) -> None:
        self.train_module = train_module
        self.corpus = corpus
        self.metrics_logger = metrics_logger
        self.settings = train_module.settings
        self.distributed = train_module.distributed
        self.run = metrics_logger.run
        self.sampler = CurriculumSampler(corpus, self.settings.seed)
        self.validation_sequences = corpus.load_validation_sequences()
        self.verifier = ShardVerifier(corpus)
        self.is_corpus_verified = False
        self.unigram_loss = self.distributed.run_on_main_process(lambda: compute_unigram_loss(corpus))
        self.validation_seconds = timings.validation * len(self.validation_sequences) / self.distributed.world_size
        self.budget = Budget(self.settings.budget, corpus.sequence_length, self.distributed)
        self.checkpoint_interval = parse_amount(self.settings.save_every, "save_every")
        self.checkpoints = CheckpointManager(self.run)
        self.state = TrainerState(self.sampler.get_initial_cursors())
        self.backends = set[str]()
        self._last_checkpoint = 0.0, 0  # seconds and tokens
        self._recent_steps: deque[tuple[float, int]] = deque(maxlen=20)

    def train(self) -> RunSummary:
        verification = self.verifier if self.distributed.is_main_process else nullcontext()
        with defer_stop_signals() as stop_event, verification, show_progress("pretrain") as report_progress:
            self.verify_corpus(VERIFICATION_TIMEOUT_SECONDS)
            self.resume()
            if not self.budget.limit:  # budget=0tok exports the initial weights
                self.state.val_loss = self.train_module.compute_validation_loss(self.validation_sequences)
                self.state.progress = 1.0
            while self.state.progress < 1:
                try:
                    self.advance_run(stop_event.is_set, report_progress)
                except KernelMismatch as mismatch:
                    self.leave_kernels(str(mismatch))
            self.distributed.run_on_main_process(self.export_model)
            summary = self.write_summary("finished")
            if any(self.distributed.all_gather_object(stop_event.is_set())):  # `compare` must not start its next stage
                raise Interrupted(f"Pretraining is complete in {self.run.path}.")
            return summary

    def advance_run(self, should_stop: Callable[[], bool], report_progress: ProgressCallback) -> None:
        """Take one step, then any validation, rollback or checkpoint that is due."""
        state = self.state
        metrics = self.train_step(should_stop)
        self.verify_corpus(None if state.progress >= 1 else 0)
        if metrics is None:
            self.check_kernels()
            saved = f"Step {state.step} is saved" if self.save_checkpoint() else "The last checkpoint is kept"
            raise Interrupted(f"{saved} in {self.run.path}.")
        divergence_cause = self.validate(metrics) if self.is_validation_due() else None
        if self.distributed.is_main_process:
            self.metrics_logger.log_metrics(metrics)
        report_progress(state.progress, self.format_progress(metrics))
        if divergence_cause:
            self.roll_back(divergence_cause)
        elif self.is_checkpoint_due():
            self.check_kernels()
            self.save_checkpoint()

    def check_kernels(self) -> None:
        """This precedes each checkpoint, so the kernels and the modules agree on every stored one."""
        if self.train_module.mode.backend != "triton":
            return
        # An overflow on some sequences need not show on those that are compared.
        if self.state.divergence_detector.is_persistently_non_finite or not math.isfinite(self.state.val_loss or 0):
            raise KernelMismatch("their loss or its gradient is not finite")
        if mismatch := self.train_module.find_kernel_mismatch(self.validation_sequences):
            raise KernelMismatch(mismatch)

    def leave_kernels(self, mismatch: str) -> None:
        """Continue on backend=torch from the latest checkpoint."""
        cause = f"the kernels failed at step {self.state.step}: {mismatch}"
        if self.settings.backend == "triton":
            raise UserError(f"backend=triton, but {cause}. Resume from the latest checkpoint with backend=torch.")
        logger.warning("Continuing with backend=torch from the latest checkpoint, because %s.", cause)
        self.resume(kernel_error=cause)

    def verify_corpus(self, timeout: float | None) -> None:
        """Raise if a shard is damaged. Waiting is outside the budget."""
        if not self.is_corpus_verified:
            seconds = self.budget.get_local_seconds()
            wait = functools.partial(self.verifier.wait_until_verified, timeout)
            self.is_corpus_verified = self.distributed.run_on_main_process(wait)
            if timeout is None:
                self.budget.set_clock(seconds)

    def load_batch(self, batch_size: int, progress: float) -> tuple[BatchIndices, range, np.ndarray]:
        """Return the batch, this rank's part of it and that part's sequences. Start reading the next batch."""
        state = self.state
        rank = self.distributed.rank
        world_size = self.distributed.world_size
        # Under a time budget, the progress at the end of the step is extrapolated from the throughput so far.
        progress_per_token = progress / max(state.tokens, 1) if self.budget.is_timed else 1 / self.budget.limit

        def sample_batch(cursors: list[int], size: int, start: float) -> tuple[BatchIndices, slice, float]:
            end = start + progress_per_token * size * self.corpus.sequence_length
            part = slice(size * rank // world_size, size * (rank + 1) // world_size)
            return self.sampler.sample_batch_indices(cursors, size, start, end), part, end

        indices, part, end_progress = sample_batch(state.cursors, batch_size, progress)
        sequences = self.sampler.read_sequences(indices, part)
        if end_progress < 1:
            next_size = compute_batch_size(end_progress, self.settings.train)
            next_indices, next_part, _ = sample_batch(indices.next_cursors, next_size, end_progress)
            self.sampler.loader.prefetch_sequences(next_indices.list_keys(next_part))
        return indices, range(part.start, part.stop), sequences

    def train_step(self, should_stop: Callable[[], bool]) -> StepMetrics | None:
        """Take one optimizer step. If any rank is asked to stop, leave the state unchanged and return None."""
        state = self.state
        module = self.train_module
        length = self.corpus.sequence_length
        progress = self.budget.compute_progress(self.budget.synchronize_clock(), state.tokens)
        batch_size = self.budget.clamp_batch_size(compute_batch_size(progress, self.settings.train), state.tokens)
        indices, part, sequences = self.load_batch(batch_size, progress)
        for offset in range(0, len(part), module.micro_batch_size):
            if should_stop() or (offset and self.budget.is_out_of_time()):
                break
            micro_batch = sequences[offset : offset + module.micro_batch_size]
            module.accumulate_gradients(micro_batch, sum(state.cursors) + part[offset], batch_size)
        totals = module.reduce_gradients(should_stop())
        if totals.stop_request_count:
            module.zero_grad()
            return None

        loss = totals.loss / totals.sequence_count
        learning_rate = compute_learning_rate(progress, self.settings.train)
        loss_scale = module.grad_scaler.get_scale()
        norm = module.step_optimizers(learning_rate, gradient_scale=batch_size / totals.sequence_count)
        # GradScaler overflow is expected while the loss scale is above 1.
        is_non_finite = not math.isfinite(loss) or (not math.isfinite(norm) and loss_scale <= 1)
        mask_rate = 1 if self.settings.model.causal else self.settings.train.mask_rate
        state.divergence_detector.record_loss(loss, is_non_finite, totals.sequence_count * length * mask_rate)
        state.skipped_steps += not math.isfinite(norm)
        state.step = state.step + 1
        state.cursors = indices.next_cursors
        state.tokens += totals.sequence_count * length
        state.seconds = self.budget.synchronize_clock()
        previous_progress = state.progress
        state.progress = self.budget.compute_progress(state.seconds, state.tokens)
        metrics = StepMetrics(
            step=state.step,
            tokens=state.tokens,
            seconds=state.seconds,
            progress=state.progress,
            loss=loss,
            lr=learning_rate,
            batch_size=totals.sequence_count,
            grad_norm=norm,
        )
        if state.step == 1 or int(GAIN_LOGS_PER_RUN * previous_progress) < int(GAIN_LOGS_PER_RUN * state.progress):
            metrics["gains"] = collect_gains(module.model)
        return metrics

    def is_validation_due(self) -> bool:
        state = self.state
        min_tokens = MIN_TRAINING_TO_VALIDATION_RATIO * self.validation_sequences.size
        # Early on the interval doubles, so that a long run has a baseline for divergence within its first minutes.
        interval = min(1 / VALIDATIONS_PER_RUN, state.validated_at_progress)
        is_scheduled = (
            state.progress - state.validated_at_progress >= interval
            and state.tokens - state.validated_at_tokens >= min_tokens
            and self.has_time_for(self.validation_seconds)
        )
        return is_scheduled or state.progress >= 1 or state.divergence_detector.is_spike_persistent

    def validate(self, metrics: StepMetrics) -> str | None:
        """Add the validation loss to `metrics`. Return the cause of divergence, if the run has diverged."""
        state = self.state
        metrics["val_loss"] = state.val_loss = self.train_module.compute_validation_loss(self.validation_sequences)
        self.check_kernels()
        state.validated_at_tokens = state.tokens
        state.validated_at_progress = state.progress
        baselines = math.log(self.corpus.vocab_size), self.unigram_loss
        return state.divergence_detector.check_divergence(state.val_loss, *baselines, state.step, state.progress >= 1)

    def has_time_for(self, seconds: float) -> bool:
        return not self.budget.is_timed or self.state.seconds + 2 * seconds < self.budget.limit

    def is_checkpoint_due(self) -> bool:
        state = self.state
        (seconds, tokens) = self._last_checkpoint
        is_scheduled = self.checkpoint_interval.is_reached(state.seconds - seconds, state.tokens - tokens)
        # Scheduled checkpoints wait for the checksums, so that none holds steps on a damaged shard.
        return state.progress >= 1 or (
            is_scheduled and self.is_corpus_verified and self.has_time_for(state.save_seconds)
        )

    def save_checkpoint(self) -> bool:
        state = self.state
        state.seconds = self.budget.synchronize_clock()
        state.grad_scaler = self.train_module.grad_scaler.state_dict()
        saved_state = dataclasses.replace(state)
        if state.divergence_detector.is_loss_stable and state.step > state.stable_step:
            saved_state.rollback_step = state.stable_step
            saved_state.stable_step = state.step

        def write_checkpoint() -> tuple[bool, float]:
            self.metrics_logger.flush_metrics()
            is_saved = self.checkpoints.save(saved_state, self.train_module.state_dict())
            return is_saved, self.budget.get_local_seconds() - state.seconds

        is_saved, state.save_seconds = self.distributed.run_on_main_process(write_checkpoint)
        self._last_checkpoint = state.seconds, state.tokens
        if is_saved:
            state.rollback_step = saved_state.rollback_step
            state.stable_step = saved_state.stable_step
            self.write_summary("unfinished")
        return is_saved

    def load_checkpoint(self, step: int) -> TrainerState:
        state = self.checkpoints.load(step, self.train_module.state_dict())
        if state.grad_scaler:
            self.train_module.grad_scaler.load_state_dict(state.grad_scaler)
        return state

    def resume(self, kernel_error: str | None = None) -> None:
        step = self.distributed.run_on_main_process(self.checkpoints.find_latest_valid_step)
        if step is None and kernel_error:
            raise UserError(f"No checkpoint in {self.run.path}, and {kernel_error}. Start again with backend=torch.")
        if step is not None:
            kernel_error = kernel_error or self.checkpoints.load(step, {}).kernel_error
        if kernel_error and self.settings.backend == "auto":
            self.train_module.switch_to_torch(kernel_error)
        self.backends = {self.train_module.mode.backend}
        self._recent_steps.clear()
        start_seconds = self.budget.get_local_seconds()
        if step is not None:
            self.state = self.load_checkpoint(step)
            logger.info("Resuming from step %d, %.0f%% through the budget", step, 100 * self.state.progress)
        state = self.state
        state.kernel_error = kernel_error
        load_seconds = self.distributed.broadcast_object(self.budget.get_local_seconds() - start_seconds)
        state.save_seconds = state.save_seconds or load_seconds
        state.devices = sorted({*state.devices, *self.distributed.all_gather_object(self.train_module.device.name)})
        if (summary := self.distributed.run_on_main_process(self.run.read_summary)).get("steps"):
            self.backends.update(summary["backend"].split(" + "))
        state.max_world_size = max(state.max_world_size, self.distributed.world_size)
        self.distributed.run_on_main_process(lambda: self.metrics_logger.truncate_metrics(state.step))
        self.budget.set_clock(state.seconds)
        self._last_checkpoint = state.seconds, state.tokens
        if step is None:
            self.save_checkpoint()  # provides a rollback target, and measures save_seconds
        # The exported model is a third of a checkpoint's size.
        self.budget.reserve_seconds(self.validation_seconds + state.save_seconds * 4 / 3)

    def roll_back(self, cause: str) -> None:
        """Restore the weights and optimizers, but not the data position or the budget, to skip the bad batches."""
        self.verify_corpus(timeout=None)  # a damaged shard may be the cause
        state = self.state
        max_step = self.state.rollback_step
        step = self.distributed.run_on_main_process(lambda: self.checkpoints.find_latest_valid_step(max_step))
        restored = None if step is None else self.load_checkpoint(step)
        # A model that lost most of its training would misrepresent its budget.
        is_too_late = state.progress >= 1 or (restored and state.progress - restored.progress > MAX_ROLLBACK_FRACTION)
        if restored is None or is_too_late or state.rollbacks >= MAX_ROLLBACKS:
            self.write_summary("diverged", cause)
            again = " again, after a rollback" if state.rollbacks else ""
            raise Diverged(f"Training diverged at step {state.step}{again}: {cause}. Try a lower train.lr.")
        logger.warning("Training diverged at step %d: %s. Rolling back to step %d.", state.step, cause, step)
        state.divergence_detector = restored.divergence_detector
        state.val_loss = restored.val_loss
        state.rollback_step = state.stable_step = restored.step
        state.rollbacks += 1
        self.save_checkpoint()

    def export_model(self) -> None:
        remove_atomically(self.run.model_directory)  # exists if the run was killed before its final summary
        with write_atomically(self.run.model_directory) as temporary_directory:
            save_model(self.train_module.model, self.run.template_directory, temporary_directory)

    def write_summary(self, status: RunStatus, cause: str | None = None) -> RunSummary:
        state = self.state
        seconds = self.budget.synchronize_clock()
        runtime = self.train_module.runtime
        changes = RunSummary(
            status=status,
            steps=state.step,
            tokens=state.tokens,
            seconds=seconds,
            tokens_per_second=state.tokens / seconds if state.tokens else None,
            val_loss=state.val_loss,
            passes_over_data=state.tokens / self.corpus.tokens_per_pass,
            unigram_loss=self.unigram_loss,
            skipped_steps=state.skipped_steps,
            rollbacks=state.rollbacks,
            device=" + ".join(state.devices),
            device_count=state.max_world_size,
            precision=runtime.device.precision,
            backend=" + ".join(sorted(self.backends)),
            compiled=all(self.distributed.all_gather_object(self.train_module.is_compiled)),
            cuda_graphs=self.train_module.mode.use_cuda_graphs,
            micro_batch=self.train_module.micro_batch_size,
            peak_memory_bytes=runtime.device.get_peak_memory_bytes(),
        )
        if self.train_module.fallback_cause:
            changes["backend_fallback"] = self.train_module.fallback_cause
        if cause:
            changes["cause"] = cause
        return self.distributed.run_on_main_process(lambda: self.run.update_summary(changes))

    def format_progress(self, metrics: StepMetrics) -> str:
        state = self.state
        budget = self.budget
        self._recent_steps.append((state.seconds, state.tokens))
        seconds, tokens = self._recent_steps[0] if len(self._recent_steps) > 1 else (0.0, 0)
        speed = (state.tokens - tokens) / (state.seconds - seconds)
        remaining = budget.amount.value - state.seconds if budget.is_timed else (budget.limit - state.tokens) / speed
        throughput = f"{format_count(speed)} tokens/s  batch {metrics['batch_size']}"
        return f"loss {metrics['loss']:.3f}  {throughput}  {format_duration(remaining)} left"
