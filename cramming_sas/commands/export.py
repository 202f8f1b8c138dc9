"""The `export` command: write a run or a checkpoint as a model directory with a model card, and upload it."""

import logging
import tempfile
from pathlib import Path

from huggingface_hub import HfApi

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..errors import UserError
from ..pretraining.models import load_model, save_model
from ..report.model_card import render_model_card
from ..storage.files import write_atomically
from ..storage.hub import describe_hub_error
from ..storage.model_sources import ModelSource, convert_checkpoint, count_all_tokens, resolve_model

logger = logging.getLogger(__name__)

MODEL_CARD_FILE = "README.md"


def export(settings: Settings) -> Path:
    """Write `settings.checkpoint` to `settings.out`, upload it if `settings.push` is set, and return the directory."""
    validate_settings(settings)
    if not settings.checkpoint or not settings.out:
        raise UserError("export requires checkpoint=RUN_DIRECTORY and out=NEW_DIRECTORY.")
    source = resolve_model(settings.checkpoint)
    with tempfile.TemporaryDirectory() as scratch_directory:
        if source.pending_checkpoint:
            source = convert_checkpoint(source.pending_checkpoint, Path(scratch_directory, "model"))
        directory = _export_pretrained_model(source, settings)
    if settings.push:
        _push_to_hub(directory, settings.push, settings.private)
    return directory


def _export_pretrained_model(source: ModelSource, settings: Settings) -> Path:
    if source.run is None or source.summary is None:
        raise UserError(f"checkpoint={settings.checkpoint} is neither a run nor one of its checkpoints/step-N.")
    model = load_model(source.path, settings.trust_remote_code)
    model.config.trained_tokens = count_all_tokens(source.summary)
    directory = Path(str(settings.out)).expanduser().resolve()
    card = render_model_card(source.run, source.summary).encode()
    # The card contains the run id and the step, so an identical card means this export exists: retry only the upload.
    if not ((directory / MODEL_CARD_FILE).is_file() and (directory / MODEL_CARD_FILE).read_bytes() == card):
        if directory.is_file() or any(directory.glob("*")):
            raise UserError(f"{directory} is not empty, and nothing is overwritten. Choose another out=.")
        with write_atomically(directory) as temporary_directory:
            save_model(model, source.path, temporary_directory)
            (temporary_directory / MODEL_CARD_FILE).write_bytes(card)
    return directory


def _push_to_hub(directory: Path, name: str, private: bool) -> None:
    try:
        api = HfApi()
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        if private and not api.model_info(repo_id).private:
            raise UserError(f"{repo_id} exists and is public. To publish there, add private=false.")
        api.upload_folder(repo_id=repo_id, folder_path=directory, commit_message="Export from cramming-sas")
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises unrelated types for offline, forbidden and invalid names
        cause = describe_hub_error(error, "Check the name, and run `hf auth login` or set HF_TOKEN, with write access.")
        raise UserError(
            f"The model is in {directory}, but push={name} failed: {cause}\nRun this again to retry."
        ) from error
    logger.info("Pushed to %s", repo_id)
