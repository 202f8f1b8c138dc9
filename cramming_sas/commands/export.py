"""The `export` command: write a model as a directory with a model card, and upload it."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..deployment.onnx_model import OnnxModel, require_packages
from ..errors import UserError
from ..finetuning.onnx_export import describe_int8_agreement, load_agreement_sample, write_onnx_model
from ..finetuning.task_types import FINETUNING_CONFIG_KEY
from ..finetuning.task_types.token_states import TokenStates
from ..finetuning.trained_models import TrainedModel, load_trained_model
from ..model import SasConfig
from ..pretraining.models import load_model, save_model
from ..report.model_card import ModelDescription, OnnxDescription, render_model_card, render_onnx_section
from ..storage.files import write_atomically
from ..storage.hub import describe_hub_error
from ..storage.model_sources import ModelSource, convert_checkpoint, count_all_tokens, read_kept_result, resolve_model

logger = logging.getLogger(__name__)

MODEL_CARD_FILE = "README.md"


def export(settings: Settings) -> Path:
    """Write `settings.checkpoint` to `settings.out`, upload it if `settings.push` is set, and return the directory."""
    validate_settings(settings)
    _validate_export_settings(settings)
    directory = Path(str(settings.out)).expanduser().resolve()
    source = resolve_model(settings.checkpoint)
    with tempfile.TemporaryDirectory() as scratch_directory:
        if source.pending_checkpoint:
            source = convert_checkpoint(source.pending_checkpoint, Path(scratch_directory, "model"))
        if source.summary and settings.task.type == "auto" and settings.format == "safetensors":
            _export_language_model(source, settings, directory)
        else:
            _export_trained_model(source, settings, directory)
    if settings.push:
        _push_to_hub(directory, settings.push, settings.private)
    return directory


def _validate_export_settings(settings: Settings) -> None:
    if not settings.checkpoint or not settings.out:
        raise UserError("export requires checkpoint=RUN_OR_MODEL and out=NEW_DIRECTORY.")
    if settings.quantize and settings.format != "onnx":
        raise UserError(f"quantize={settings.quantize} requires format=onnx.")
    if settings.input_file and not settings.quantize:
        raise UserError("export reads input_file only to measure quantize=int8. Remove input_file=.")
    if settings.format == "onnx":
        require_packages("onnx", "onnxscript", "onnxruntime")


def _export_language_model(source: ModelSource, settings: Settings, directory: Path) -> None:
    assert source.summary is not None
    model = load_model(source.path, settings.trust_remote_code)
    model.config.trained_tokens = count_all_tokens(source.summary)
    pipeline_tag = "text-generation" if model.can_generate() else "fill-mask"
    card = render_model_card(source, _describe_model(model, settings, pipeline_tag))
    _write_directory(directory, card, lambda target: save_model(model, source.path, target))


def _export_trained_model(source: ModelSource, settings: Settings, directory: Path) -> None:
    trained = load_trained_model(settings, source, default_type=TokenStates if settings.format == "onnx" else None)
    task_type, model, tokenizer, text_columns = trained
    if isinstance(model, OnnxModel):
        raise UserError(f"checkpoint={settings.checkpoint} is an ONNX graph. Export the model that it came from.")
    description = _describe_model(model, settings, task_type.pipeline_tag)
    if not isinstance(task_type, TokenStates):
        record = getattr(model.config, FINETUNING_CONFIG_KEY, {})
        record = record | {"type": task_type.name, "max_length": tokenizer.max_length}
        setattr(model.config, FINETUNING_CONFIG_KEY, record)
        description = description._replace(
            task_type=task_type.name,
            task_name=record.get("task"),
            text_columns=text_columns if task_type.has_fixed_text_columns else None,
            labels=task_type.task.labels,
            max_length=tokenizer.max_length,
            metrics=record.get("metrics"),
        )

    def write_files(target: Path) -> str | None:
        tokenizer.tokenizer.save_pretrained(target)
        task_type.save_extra_files(model, tokenizer, target)
        return (
            _write_graph(trained, source, settings, target)
            if settings.format == "onnx"
            else model.save_pretrained(target)
        )

    _write_directory(directory, render_model_card(source, description), write_files)


def _write_graph(trained: TrainedModel, source: ModelSource, settings: Settings, directory: Path) -> str:
    """Return the card's section about the graph."""
    sample = load_agreement_sample(trained, settings, read_kept_result(source)) if settings.quantize else None
    signature, (shapes, relative_error) = write_onnx_model(trained, directory, quantize=bool(settings.quantize))
    logger.info("The graph matches torch on %d other shapes, to a relative error of %.0e.", len(shapes), relative_error)
    agreement = describe_int8_agreement(trained, directory, sample) if sample else None
    description = OnnxDescription(signature.input_names, signature.output_name, shapes, relative_error, agreement)
    return render_onnx_section(description, trained.tokenizer.max_length)


def _describe_model(model: Any, settings: Settings, pipeline_tag: str) -> ModelDescription:
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if not name.startswith("pooler."):  # a bare encoder's is unused, and may be newly initialized
            digest.update(parameter.detach().contiguous().numpy().data)
    return ModelDescription(
        file_format="-".join(filter(None, [settings.format, settings.quantize])),
        parameter_count=model.num_parameters(),
        weights_fingerprint=digest.hexdigest()[:16],
        is_sas_model=isinstance(model.config, SasConfig),
        has_custom_block=bool(getattr(model.config, "block_code", None)),
        pipeline_tag=pipeline_tag,
    )


def _write_directory(directory: Path, card: str, write_files: Callable[[Path], str | None]) -> None:
    """`write_files` may return a section to append to `card`.

    The card names the weights and the format. If `directory` has that card, the export exists, and only an upload is
    left to retry.
    """
    card_path = directory / MODEL_CARD_FILE
    if card_path.is_file() and card_path.read_bytes().startswith(card.encode()):
        logger.info("%s already holds this export.", directory)
        return
    if directory.is_file() or any(directory.glob("*")):
        raise UserError(f"{directory} is not empty, and nothing is overwritten. Choose another out=.")
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        section = write_files(temporary_directory)
        (temporary_directory / MODEL_CARD_FILE).write_bytes((card + (section or "")).encode())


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
