"""The `diagnose` command: signal propagation through the layers, at initialization or after training."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..config.loading import parse_overrides, resolve_settings
from ..config.resolution import collect_explicit_values
from ..config.schema import MIN_VOCAB_SIZE, Settings
from ..console import format_text_table
from ..errors import UserError
from ..model import LanguageModel
from ..pretraining.models import build_model, load_model
from ..report.plotting import create_figure, get_color, get_line_style
from ..storage.files import write_text_atomically
from ..storage.model_sources import read_model_config, resolve_local_model
from .prepare import prepare

SEQUENCE_COUNT = 4
DEFAULT_BLOCKS = ["pre_ln", "skipless", "sas", "sas_p"]
STATISTIC_TITLES = {"norm": "activation norm (RMS)", "cosine": "mean cosine between tokens", "rank": "effective rank"}


@dataclass
class SignalStatistics:
    """Statistics of the embeddings and each block's output; None if not finite. The fields are the JSON keys."""

    model: str
    norm: list[float | None]
    cosine: list[float | None]
    rank: list[float | None]


@dataclass
class Diagnosis:
    signals: list[SignalStatistics]
    inputs: str
    figure: Path

    def render(self) -> str:
        table = [["Model", "Layers", "Norm", "Cosine", "Rank"]]
        for signal in self.signals:
            endpoints = ((getattr(signal, name)[layer] for layer in (0, -1)) for name in STATISTIC_TITLES)
            ranges = (" to ".join("not finite" if v is None else f"{v:.3g}" for v in pair) for pair in endpoints)
            table.append([signal.model, str(len(signal.norm) - 1), *ranges])
        title = f"From the embeddings to the last block, on {self.inputs}"
        return f"{title}\n{format_text_table(table)}\nFigure: {self.figure}"


def diagnose(*arguments: str) -> Diagnosis:
    """Measure newly initialized `blocks`, or `checkpoint`, on `data.source` if set and else on random tokens."""
    overrides = {"blocks": DEFAULT_BLOCKS} | collect_explicit_values(parse_overrides(arguments), reduce_stored=True)
    settings = resolve_settings(overrides)
    has_text = "data.preset" in overrides or "data.source" in overrides
    signals = []
    if settings.checkpoint:
        directory = resolve_local_model(settings.checkpoint, "checkpoint").path
        settings.model.vocab_size = max(read_model_config(directory)["vocab_size"], MIN_VOCAB_SIZE)
        settings.data.tokenizer = str(directory)
        model = load_model(directory, settings.trust_remote_code)
        name = Path(settings.checkpoint).resolve().name
        signals.append(trace_signal(name, model, _load_inputs(settings, model.config.vocab_size, has_text)))
    else:
        name = f"{settings.model.layers}-layers"
        input_ids = _load_inputs(settings, settings.model.vocab_size, has_text)
        for block in [overrides["block"]] if "block" in overrides else settings.blocks:
            block_settings = resolve_settings(overrides | {"block": block})
            model = build_model(block_settings, settings.model.vocab_size)
            signals.append(trace_signal(block_settings.block, model, input_ids))

    path = Path(settings.out or "runs/diagnose").expanduser() / f"signal-{name}"
    _draw_signals(signals, path)
    write_text_atomically(path.with_name(f"{path.name}.json"), json.dumps(list(map(dataclasses.asdict, signals))))
    inputs = "validation sequences" if has_text else "random tokens"
    return Diagnosis(signals, inputs, path.with_name(f"{path.name}.png"))


@torch.no_grad()
def trace_signal(name: str, model: LanguageModel, input_ids: Tensor) -> SignalStatistics:
    # Hooks, because the last of `output_hidden_states` is taken after the final norm.
    states: list[Tensor] = []
    modules = [*model.encoder.blocks, model.encoder.final_norm]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])) for module in modules]
    model.eval().encoder(input_ids)
    for hook in hooks:
        hook.remove()
    by_layer = [compute_statistics(state.double()) if state.isfinite().all() else (None,) * 3 for state in states]
    return SignalStatistics(name, *map(list, zip(*by_layer, strict=True)))


def compute_statistics(x: Tensor) -> tuple[float, float, float]:
    """`x` is [B, T, d]. The effective rank (Roy and Vetterli) is exp of the entropy of the singular values."""
    length = x.shape[1]
    directions = torch.nn.functional.normalize(x, dim=-1)
    cosines = (directions.sum(1).square().sum(-1) - length) / (length * (length - 1))
    spectrum = torch.nn.functional.normalize(torch.linalg.svdvals(x), p=1, dim=-1)
    ranks = torch.special.entr(spectrum).sum(-1).exp()
    return x.square().mean().sqrt().item(), cosines.mean().item(), ranks.mean().item()


def _load_inputs(settings: Settings, vocab_size: int, has_text: bool) -> Tensor:
    if not has_text:
        generator = torch.Generator().manual_seed(settings.seed)
        return torch.randint(vocab_size, (SEQUENCE_COUNT, settings.data.row_length), generator=generator)
    settings.data.tokens = settings.data.tokens or "1tok"  # the validation set is prepared before any shard
    input_ids = torch.from_numpy(prepare(settings).load_validation_sequences()[:SEQUENCE_COUNT].astype("int64"))
    if input_ids.max() >= vocab_size:
        raise UserError(f"The corpus has token ids above the model's {vocab_size - 1}. Set model.vocab_size to match.")
    return input_ids


def _draw_signals(signals: list[SignalStatistics], path: Path) -> None:
    with create_figure(path, len(STATISTIC_TITLES), scale=0.8) as panels:
        for axes, (name, title) in zip(panels, STATISTIC_TITLES.items(), strict=True):
            for index, signal in enumerate(signals):
                values = [torch.nan if value is None else value for value in getattr(signal, name)]
                axes.plot(values, color=get_color(index), linestyle=get_line_style(index), label=signal.model)
            axes.set(title=title, xlabel="layer")
            axes.locator_params("x", integer=True)
        norms = [norm for signal in signals for norm in signal.norm if norm]
        if norms and max(norms) > 1000 * min(norms):
            panels[0].set_yscale("log")
            panels[0].yaxis.set_major_formatter("{x:g}")
        panels[1].set_ylim(min(panels[1].get_ylim()[0], -0.05), 1.05)
        panels[2].set_ylim(bottom=0)
