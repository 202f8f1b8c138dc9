"""Checkpoints: written atomically as safetensors and JSON, and verified by checksum before loading."""

import itertools
import json
import logging

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import CorruptFileError, UserError, summarize_error
from ..storage.documents import CHECKPOINT_MANIFEST
from ..storage.files import compute_sha256, describe_checksum_mismatch, remove_atomically, write_atomically
from ..storage.run_directory import CHECKPOINT_MANIFEST_FILE, RunDirectory
from .state import TrainerState

logger = logging.getLogger(__name__)

type StateDicts = dict[str, dict[str, Tensor]]  # each is stored as <name>.safetensors
STATE_FILE = "state.json"
KEEP_LATEST_COUNT = 2


class CheckpointManager:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run

    def save(self, state: TrainerState, state_dicts: StateDicts) -> bool:
        """Return whether the checkpoint is on disk. A failure is not fatal, since disk space may be freed later."""
        directory = self.run.get_checkpoint_directory(state.step)
        if directory.exists():
            return True
        try:
            with write_atomically(directory) as temporary_directory:
                temporary_directory.mkdir()
                (temporary_directory / STATE_FILE).write_text(json.dumps(state.state_dict()))
                for name, state_dict in state_dicts.items():
                    save_file(state_dict, temporary_directory / f"{name}.safetensors")
                checksums = {path.name: compute_sha256(path) for path in temporary_directory.iterdir()}
                CHECKPOINT_MANIFEST.write(temporary_directory / CHECKPOINT_MANIFEST_FILE, {"sha256": checksums})
        except (OSError, SafetensorError) as error:
            logger.warning("Cannot save a checkpoint in %s: %s. Older ones remain.", directory, summarize_error(error))
            return False
        older_steps = self.run.list_checkpoint_steps()[:-KEEP_LATEST_COUNT]
        for step in set(older_steps) - {state.rollback_step, state.stable_step}:
            remove_atomically(self.run.get_checkpoint_directory(step))
        return True

    def load(self, step: int, state_dicts: StateDicts) -> TrainerState:
        """Copy the stored tensors into `state_dicts` in place. A buffer that was not stored keeps its value."""
        directory = self.run.get_checkpoint_directory(step)
        for name, state_dict in state_dicts.items():
            with safe_open(directory / f"{name}.safetensors", "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    state_dict[key].copy_(file.get_tensor(key))
        return TrainerState.from_state_dict(json.loads((directory / STATE_FILE).read_text()))

    def find_latest_valid_step(self, max_step: int | None = None) -> int | None:
        """Return None if there is no checkpoint. Corrupt checkpoints after the valid one are renamed and kept."""
        corrupt_directories = []
        for step in reversed([s for s in self.run.list_checkpoint_steps() if max_step is None or s <= max_step]):
            if error := self.find_corruption(step):
                corrupt_directories.append(self.run.get_checkpoint_directory(step))
                logger.warning("The checkpoint %s is corrupt: %s", corrupt_directories[-1], error)
                continue
            for directory in corrupt_directories:
                candidates = (directory.with_suffix(f".damaged-{number}") for number in itertools.count(1))
                renamed = directory.rename(next(path for path in candidates if not path.exists()))
                logger.warning("Falling back to step %d. The corrupt checkpoint is kept as %s.", step, renamed.name)
            return step
        if corrupt_directories:
            raise UserError(f"No valid checkpoint in {self.run.checkpoints_directory}. Restore one, or change out=.")
        return None

    def find_corruption(self, step: int) -> str | None:
        """Return an error message, or None if every checksum matches."""
        directory = self.run.get_checkpoint_directory(step)
        try:
            for name, expected in CHECKPOINT_MANIFEST.read(directory / CHECKPOINT_MANIFEST_FILE)["sha256"].items():
                if (actual := compute_sha256(directory / name)) != expected:
                    return describe_checksum_mismatch(directory / name, expected, actual)
        except (FileNotFoundError, CorruptFileError, KeyError) as error:
            return summarize_error(error)
        return None
