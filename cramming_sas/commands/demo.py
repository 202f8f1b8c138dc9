"""The `demo` command: the real pipeline on a very small model and generated data."""

import logging
from pathlib import Path
from typing import Any

from ..config.loading import parse_overrides
from ..config.sweep import get_study_directory
from ..demo.generator import write_corpus, write_tasks
from ..storage.files import write_atomically
from .compare import compare

logger = logging.getLogger(__name__)

DEMO_ARGUMENTS = """
    blocks=[pre_ln,sas_p] size=tiny recipe=fast budget=1.2Mtok out=runs/demo compile=false precision=fp32
    model.layers=2 model.width=64 model.heads=2 model.vocab_size=256 data.row_length=32 train.lr=3e-3
    train.batch_size=32 train.batch_step=32 glue.seeds=[0,1] glue.epochs=3 glue.lr=1e-3
"""


def run_demo(*arguments: str, **options: Any) -> list[Path]:
    """Return the run directories, for `table`. `key=value` arguments override the demo's own.

    `options` are the keyword arguments of `compare`.
    """
    arguments = *DEMO_ARGUMENTS.split(), *arguments
    directory = get_study_directory(parse_overrides(arguments)) / "generated"
    logger.info("This demo learns a synthetic language. Its scores say nothing about GLUE or about the blocks.")
    for name, write in ("text.jsonl", write_corpus), ("glue", write_tasks):
        if not (directory / name).exists():
            with write_atomically(directory / name) as temporary_path:
                write(temporary_path)
    sources = f"data.source={directory / 'text.jsonl'}", f"glue.source={directory / 'glue'}"
    return compare(*sources, *arguments, **options)
