"""How large the activations of a SAS-P model without norms get on GLUE examples, with dropout placed in three ways.

Usage: python benchmarks/no_norm_activations.py MODEL_DIRECTORY GLUE_DIRECTORY
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

from cramming_sas.model import SasModel
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split

EXAMPLE_COUNT = 512
DROPOUT = 0.1


def add_attention_output_dropout(model: SasModel) -> SasModel:
    """Blocks with a skip connection apply dropout here. In a skipless block, this output is the entire signal."""
    for block in model.blocks:
        block.attention.register_forward_hook(lambda _, __, output: torch.nn.functional.dropout(output, DROPOUT))
    return model


@torch.no_grad()
def compute_peak_activations(model: SasModel, batch) -> torch.Tensor:
    """Each example's largest activation in any layer, in float32."""
    states = model.train()(**batch, output_hidden_states=True).hidden_states
    sizes = torch.stack(states).abs().nan_to_num(torch.inf, torch.inf).amax((0, 3))
    return sizes.masked_fill(batch["attention_mask"] == 0, 0).amax(1)


def main(directory, glue):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    models = {
        "no dropout": AutoModel.from_pretrained(directory),
        "our dropout": AutoModel.from_pretrained(directory, dropout=DROPOUT),
        "also on attention's output": add_attention_output_dropout(
            AutoModel.from_pretrained(directory, dropout=DROPOUT)
        ),
    }
    for task in GLUE_TASKS["cola"], GLUE_TASKS["sst2"], GLUE_TASKS["mrpc"]:
        columns = map(list, zip(*read_split(glue, task, "train").texts[:EXAMPLE_COUNT], strict=True))
        batch = tokenizer(*columns, padding=True, truncation=True, max_length=128, return_tensors="pt")
        for name, model in models.items():
            torch.manual_seed(0)
            peaks = compute_peak_activations(model, batch)
            overflow_count = int((peaks > torch.finfo(torch.float16).max).sum())
            print(f"{task.title:6}{name:28}largest {peaks.max():9.3g}, {overflow_count} of {len(peaks)} overflow fp16")


if __name__ == "__main__":
    main(*sys.argv[1:])
