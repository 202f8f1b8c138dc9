"""An exported graph behind the interface of a transformers model."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, summarize_error

ONNX_FILE = "model.onnx"
ONNX_CONFIG_KEY = "onnx_task_type"  # in the config.json of an export: the type whose outputs the graph computes


def require_packages(*names: str) -> None:
    if missing_names := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(f"ONNX models require {', '.join(missing_names)}. Run `pip install 'cramming-sas[onnx]'`.")


class OnnxOutput(dict[str, Tensor]):
    """The graph's outputs, as keys and as attributes."""

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The ONNX graph has the outputs {list(self)}, and no '{name}'.") from None


class OnnxModel(nn.Module):
    """Runs on the CPU, with as many threads as torch."""

    def __init__(self, path: Path, config: Any) -> None:
        super().__init__()
        require_packages("onnxruntime")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Spinning threads would take the cores from the tokenizer and from torch between batches.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's error types have no common base
            raise UserError(f"Cannot load {path}: {summarize_error(error)} Export it again.") from None
        self.config = config
        self.input_names = [value.name for value in self.session.get_inputs()]
        self.output_names = [value.name for value in self.session.get_outputs()]

    def forward(self, **inputs: Tensor) -> OnnxOutput:
        arrays = self.session.run(None, {name: inputs[name].cpu().numpy() for name in self.input_names})
        tensors = (torch.from_numpy(array).to(inputs["input_ids"].device) for array in arrays)
        return OnnxOutput(zip(self.output_names, tensors, strict=True))
