"""Pretrain a BERT-style encoder with simplified transformer blocks within a budget, and score it on GLUE."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from .console import configure_logging
from .errors import Diverged, Interrupted, UserError
from .storage.platforms import check_platform

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .commands.bench import bench as bench
    from .commands.compare import compare as compare
    from .commands.demo import run_demo as run_demo
    from .commands.diagnose import diagnose as diagnose
    from .commands.evaluate import evaluate as evaluate
    from .commands.export import export as export
    from .commands.finetune import finetune as finetune
    from .commands.plan import plan as plan
    from .commands.plan import plan_study as plan_study
    from .commands.predict import predict as predict
    from .commands.prepare import prepare as prepare
    from .commands.prepare import prepare_study as prepare_study
    from .commands.pretrain import pretrain as pretrain
    from .commands.report import compute_multipliers as compute_multipliers
    from .commands.report import differences as differences
    from .commands.report import write_report as write_report
    from .commands.submission import submission as submission
    from .commands.table import table as table
    from .config.loading import load_settings as load_settings
    from .config.schema import Settings as Settings

# Imported on first use, because importing torch takes seconds and `--help` and `table` do not need it.
_COMMANDS = "bench compare diagnose evaluate export finetune plan predict prepare pretrain submission table"
_LAZY_EXPORTS = {name: f"commands.{name}" for name in _COMMANDS.split()} | {
    "compute_multipliers": "commands.report",
    "differences": "commands.report",
    "load_settings": "config.loading",
    "plan_study": "commands.plan",
    "prepare_study": "commands.prepare",
    "run_demo": "commands.demo",
    "Settings": "config.loading",
    "write_report": "commands.report",
}
__all__ = ["Diverged", "Interrupted", "UserError", *_LAZY_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_platform()
    return getattr(importlib.import_module(f".{_LAZY_EXPORTS[name]}", __name__), name)


configure_logging()
# Register the models with the Auto classes once transformers is imported, whether before or after this package.
wrapt.register_post_import_hook(lambda _: importlib.import_module(".model", __name__), "transformers")
