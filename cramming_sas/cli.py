"""The command line: one table of commands, each of which calls a function that the package exports."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cramming_sas as api

from .config.lists import parse_list
from .config.loading import parse_overrides
from .config.reference import format_settings_help
from .config.sweep import get_study_directory
from .config.units import parse_token_count
from .console import console, is_main_process
from .errors import Interrupted, UserError
from .report.tables import TABLE_FORMATS
from .storage.platforms import check_platform

EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: running the command again resumes it
HELP_TOKENS_PER_SECOND = 10**6  # assumed, because measuring the speed on a GPU compiles the model


@dataclass(frozen=True)
class Command:
    summary: str
    example: str
    run: Callable[[argparse.Namespace], object]  # returns what to print on stdout
    settings: str = ""  # the keys and sections that --help lists; empty if the arguments are run directories
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rejected_keys: Mapping[str, str] = field(default_factory=dict)  # other commands' keys, each with its remedy


def _run_prepare(args: argparse.Namespace) -> str:
    corpora = api.prepare_study(*args.arguments, tokens_per_second=args.tokens_per_second)
    return "\n".join(str(corpus.directory) for corpus in corpora)


def _run_pretrain(args: argparse.Namespace) -> None:
    api.pretrain(api.load_settings(*args.arguments), args.tokens_per_second)


def _format_table(runs: Any, args: argparse.Namespace) -> str:
    options = {"best": args.best, "metric": args.metric, "columns": args.columns, "deviations": args.deviations}
    return api.table(runs, args.format, args.published, **options)


def _run_compare(args: argparse.Namespace) -> str | None:
    directories = api.compare(*args.arguments, tokens_per_second=args.tokens_per_second, **_get_report_options(args))
    return _format_table(get_study_directory(parse_overrides(args.arguments)), args) if directories else None


def _get_report_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("baseline", "published", "metric", "best")}


def _parse_speed(text: str) -> int:
    try:
        return parse_token_count(text, "--tokens-per-second")
    except UserError:
        raise argparse.ArgumentTypeError(f"expected a positive number, such as 600000 or 600k, got '{text}'") from None


_DRY_RUN = {"--dry-run": {"action": "store_true", "help": "show the settings, parameters, data, time and disk space"}}
_PLANNING: dict[str, Any] = {
    **_DRY_RUN,
    "--tokens-per-second": {
        "metavar": "SPEED",
        "type": _parse_speed,
        "help": "the fastest run's speed, such as 600k, for the dry run and the corpus's size; default: measured",
    },
}
_PUBLISHED = {"--published": {"action": "store_true", "help": "add the papers' rows"}}
_TABLE_OPTIONS: dict[str, Any] = {"--format": {"choices": TABLE_FORMATS, "default": "terminal"}, **_PUBLISHED}
_METRIC = {
    "--metric": {"metavar": "NAME", "help": "glue, loss, or tasks such as rte,mrpc; default: the first that applies"}
}
_BEST = {"--best": {"action": "store_true", "help": "use only each block's best row at each size, by --metric"}}
_BASELINE = {"--baseline": {"metavar": "NAME", "help": "the block or row to test against; default: the first block"}}
_TABLE_OPTIONS |= {
    **_BEST,
    **_METRIC,
    "--columns": {"metavar": "NAMES", "type": parse_list, "help": "the columns to show, such as glue,rte,loss"},
    "--deviations": {"action": "store_true", "help": "add ± to each task and to the loss"},
}
_REJECT_PUSH = {"push": "Use export to upload a model."}
_RUNTIME_KEYS = "backend compile precision micro_batch"
_TRAINING_KEYS = f"size size_source recipe budget seed out save_every trackers {_RUNTIME_KEYS} model data train"

COMMANDS = {
    "demo": Command(
        "run the whole pipeline offline, on generated data, in a few minutes",
        "out=runs/demo",
        lambda args: _format_table(api.run_demo(*args.arguments, **_get_report_options(args)), args),
        "out",
        {**_TABLE_OPTIONS, **_BASELINE},
    ),
    "prepare": Command(
        "tokenize a corpus and download tasks and models, so that compare can run offline",
        "size=tiny data.source='text/*.jsonl'",
        _run_prepare,
        "size budget checkpoint model.vocab_size data glue.source glue.tasks glue.test",
        _PLANNING,
        _REJECT_PUSH,
    ),
    "pretrain": Command(
        "pretrain within a budget, or resume",
        "size=tiny recipe=fast data.source=text budget=20Mtok",
        _run_pretrain,
        f"block block_source init trust_remote_code {_TRAINING_KEYS}",
        _PLANNING,
        {
            "blocks": "Set one block=, or use compare.",
            "seeds": "Set one seed=, or use compare.",
            "checkpoint": "To resume a run, pass it as out=. To continue from a model, pass it as init=.",
            **_REJECT_PUSH,
        },
    ),
    "finetune": Command(
        "fine-tune a model on GLUE or on your task, with several seeds",
        "checkpoint=runs/sas glue.tasks=[rte,mrpc]",
        lambda args: api.table(api.finetune(api.load_settings(*args.arguments))),
        "checkpoint out size recipe backend compile precision trust_remote_code glue task tasks",
        _DRY_RUN,
        {"seeds": "Set glue.seeds.", **_REJECT_PUSH},
    ),
    "evaluate": Command(
        "score a model on a task, with no training",
        "checkpoint=runs/sas/glue/topics/seed0 task.validation_file=test.csv out=runs/topics-test",
        lambda args: api.table(api.evaluate(api.load_settings(*args.arguments))),
        "checkpoint out precision trust_remote_code glue.source glue.tasks glue.label_order task tasks",
        rejected_keys=_REJECT_PUSH,
    ),
    "predict": Command(
        "label a file with a fine-tuned model",
        "checkpoint=runs/sas/glue/topics/seed0 input_file=new.csv out=predicted.csv",
        lambda args: api.predict(api.load_settings(*args.arguments)),
        "checkpoint input_file out precision trust_remote_code "
        "task.type task.format task.column_names task.text_columns task.max_length",
    ),
    "table": Command(
        "print the comparison table",
        "runs/* --format md",
        lambda args: _format_table(args.arguments, args),
        options=_TABLE_OPTIONS,
    ),
    "report": Command(
        "write an HTML page with the table, significance tests and figures",
        "runs/study",
        lambda args: api.write_report(args.arguments, args.out, **_get_report_options(args)),
        options={
            "--out": {"metavar": "DIRECTORY", "help": "default: report/, inside RUN if there is only one"},
            **_BASELINE,
            **_BEST,
            **_METRIC,
            **_PUBLISHED,
        },
    ),
    "compare": Command(
        "pretrain and fine-tune several blocks or swept values, then report",
        "blocks=[pre_ln,sas_p] sweep.train.lr=[1e-3,3e-3] out=runs/study",
        _run_compare,
        f"blocks seeds spread {_TRAINING_KEYS} glue task tasks",
        {**_PLANNING, **_TABLE_OPTIONS, **_BASELINE},
        _REJECT_PUSH,
    ),
    "export": Command(
        "write a run, a checkpoint or a fine-tuned model with a model card, also as ONNX",
        "checkpoint=runs/sas out=my-model",
        lambda args: api.export(api.load_settings(*args.arguments)),
        "checkpoint out format quantize input_file task.type task.text_columns push private trust_remote_code",
    ),
    "submission": Command(
        "zip a run's test-set predictions for the GLUE server",
        "runs/sas --seed 0",
        lambda args: "\n".join(str(api.submission(run, args.seed)) for run in args.arguments or ["."]),
        options={"--seed": {"type": int, "default": 0, "help": "the fine-tuning seed; default: 0"}},
    ),
    "diagnose": Command(
        "plot signal propagation through the layers",
        "size=base18 recipe=decoder blocks=[skipless,sas]",
        lambda args: api.diagnose(*args.arguments).render(),
        "block blocks checkpoint trust_remote_code size recipe seed out model data",
    ),
    "bench": Command(
        "measure each block's throughput on this machine",
        "size=tiny blocks=[pre_ln,sas_p]",
        lambda args: api.bench(*args.arguments).render(args.format),
        f"block blocks size recipe {_RUNTIME_KEYS} model data.row_length train",
        {"--format": {"choices": ["terminal", "json"], "default": "terminal"}},
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse_arguments(sys.argv[1:] if arguments is None else list(arguments))
    handlers = {}
    try:
        check_platform()
        handlers = {code: signal.signal(code, signal.default_int_handler) for code in (signal.SIGTERM, signal.SIGUSR1)}
        output = _run_command(COMMANDS[args.command], args)
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        return EXIT_USER_ERROR
    except (Interrupted, KeyboardInterrupt) as error:
        console.print(" ".join(filter(None, ["Interrupted.", str(error), "Run the same command to resume."])))
        return EXIT_INTERRUPTED
    finally:
        for code, handler in handlers.items():
            signal.signal(code, handler)
    if output and is_main_process():
        _print_output(str(output))
    return 0


def _run_command(command: Command, args: argparse.Namespace) -> object:
    overrides = parse_overrides(args.arguments) if command.settings else {}
    if args.help:
        sections = [args.parser.format_help()]
        if command.settings:
            arguments = [each for each in args.arguments if not each.startswith(("sweep.", "group."))]
            sections.append(format_settings_help(api.load_settings(*arguments), command.settings.split()))
        if overrides and "--dry-run" in command.options:
            speed = args.tokens_per_second or HELP_TOKENS_PER_SECOND
            sections.append(f"\ndry run:\n{_format_dry_run(args, speed)}")
        return "\n".join(sections)
    for key in overrides:
        if remedy := command.rejected_keys.get(key):
            raise UserError(f"{args.command} does not use {key}=. {remedy}")
    return _format_dry_run(args, args.tokens_per_second) if args.dry_run else command.run(args)


def _format_dry_run(args: argparse.Namespace, tokens_per_second: float | None) -> str:
    if args.command in ("prepare", "compare"):
        return api.plan_study(*args.arguments, command=args.command, tokens_per_second=tokens_per_second).render()
    return api.plan(api.load_settings(*args.arguments), args.command, tokens_per_second).render()


def _print_output(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # the locale may not encode characters such as ±
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader closed the pipe; redirect stdout, which Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cramming-sas", description=api.__doc__)
    parser.add_argument("--version", action="version", version=api.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  cramming-sas {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
        )
        subparser.set_defaults(parser=subparser, dry_run=False, tokens_per_second=None)
        subparser.add_argument("arguments", nargs="*", metavar="key=value" if command.settings else "RUN")
        subparser.add_argument("-h", "--help", action="store_true", help="show this help")
        for flag, keywords in command.options.items():
            subparser.add_argument(flag, **keywords)
    args, remaining = parser.parse_known_args(arguments)
    if unknown_options := [argument for argument in remaining if argument.startswith("-")]:
        parser.error(f"unknown option {unknown_options[0]} (settings are written key=value, with no dashes)")
    args.arguments += remaining  # positional arguments that follow an option
    return args
