"""Options that several commands share, and the objects that they name."""

import os
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    _ActionsContainer,
)
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from levsgl.cli.startup import defer_dependency_imports, suspend_garbage_collection
from levsgl.errors import LevsglError

if TYPE_CHECKING:
    from levsgl.data.reader import RecordReader
    from levsgl.data.table_options import TableKeywords
    from levsgl.data.tasks import TaskItem
    from levsgl.decider import Decider
    from levsgl.defaults import StoredWork
    from levsgl.evaluation.answerer import IdentifiedAnswerer
    from levsgl.models.identity import ModelIdentity
    from levsgl.protocol.error_policy import ErrorPolicy

_EMBEDDED_OPTION_NAMES = ("revision", "device", "dtype", "cache_gib", "cuda_graphs")
_SGLANG_OPTION_NAMES = ("sglang_low", "tokenizer")


def parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_engine_arguments(parser: ArgumentParser, *, endpoint: bool = False) -> None:
    group = parser.add_argument_group("engine")
    engine_group = group.add_mutually_exclusive_group()
    engine_group.add_argument("--model", metavar="NAME_OR_DIR", help="run this model in process")
    engine_group.add_argument(
        "--sglang", metavar="URL", help="an SGLang server or router (key: SGLANG_API_KEY)"
    )
    if endpoint:
        engine_group.add_argument("--endpoint", metavar="URL", help="any System One server")
        group.add_argument("--endpoint-key", metavar="KEY", help="or LEVSGL_ENDPOINT_KEY")
        group.add_argument("--endpoint-model", metavar="NAME", help="default: jev-latest")
    add_prompt_arguments(group)
    group.add_argument("--revision", help="of --model")
    group.add_argument("--device", help="cpu, cuda or mps")
    group.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "int8"))
    group.add_argument("--cache-gib", type=float, metavar="GIB", help="the KV cache's budget")
    group.add_argument(
        "--cuda-graphs", action="store_true", default=None, help="compile and capture at load"
    )
    group.add_argument("--sglang-low", metavar="URL", help="a second server, for low effort")
    group.add_argument(
        "--tokenizer", metavar="NAME_OR_DIR", help="a local copy of --sglang's model"
    )


def add_prompt_arguments(parser: _ActionsContainer) -> None:
    parser.add_argument("--calibration", metavar="FILE", help="a profile, or 'none'")
    parser.add_argument(
        "--format", metavar="NAME_OR_FILE", help="a prompt format, such as questions-first"
    )


def add_request_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--effort", choices=("low", "high", "auto"), default="high")
    parser.add_argument(
        "--orders", type=int, choices=(1, 2), default=1, help="option orders to average"
    )


def _parse_error_limit(text: str) -> tuple[str, float]:
    name, _, rate = text.rpartition("=")
    try:
        return name, float(rate)
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is neither a rate, such as 0.05, nor NAME=RATE"
        ) from None


def add_max_error_argument(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--max-error",
        type=_parse_error_limit,
        action="append",
        default=[],
        metavar="[NAME=]RATE",
        help="abstain as needed to keep this certified error rate, for all questions or for one",
    )


def get_error_policy(args: Namespace) -> "ErrorPolicy":
    from levsgl.protocol.error_policy import ErrorPolicy

    return ErrorPolicy.from_pairs(args.max_error)


def add_table_arguments(parser: ArgumentParser, *, questions_required: bool) -> None:
    parser.add_argument(
        "--questions", metavar="Q.json", required=questions_required, help="asked of every row"
    )
    parser.add_argument(
        "--column",
        action="append",
        help="a column of the state; repeat it for several (default: all but the labels)",
    )
    group = parser.add_argument_group("for a file that is ambiguous without them")
    group.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
    group.add_argument("--delimiter", metavar="CHARACTER")
    group.add_argument("--quoting", choices=("standard", "none"), help="none: quotes are text")
    group.add_argument("--sheet", metavar="NAME")
    group.add_argument("--no-header", action="store_true", help="the first row is data")
    group.add_argument("--names", metavar="A,B,...", help="the columns of a table with no header")


def _get_table_keywords(args: Namespace) -> "TableKeywords":
    return {
        "encoding": args.encoding,
        "header": args.names.split(",") if args.names else not args.no_header,
        "delimiter": "\t" if args.delimiter == r"\t" else args.delimiter,
        "quoting": args.quoting,
        "sheet": args.sheet,
    }


def add_first_level_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--first-level", type=int, choices=(0, 1), help="the label of a Score's lowest level"
    )


def add_task_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="TASK", help="task files, or labelled tables")
    add_table_arguments(parser, questions_required=False)
    add_first_level_argument(parser)
    parser.add_argument(
        "--sample", type=parse_positive_int, metavar="N", help="a random N items of each file"
    )
    parser.add_argument("--seed", type=int, default=0)


def add_save_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--save",
        metavar="RUN.jsonl",
        help="keep raw outputs here, and resume from them (default: in the user's cache)",
    )


def get_calibration_source(args: Namespace) -> str | Literal[False] | None:
    return False if args.calibration == "none" else args.calibration


@suspend_garbage_collection()
def open_decider(
    args: Namespace, stored_work: "StoredWork" = None, *, suppress_warnings: bool = False
) -> "Decider":
    # torch.compile cannot trace through a global that is not imported yet.
    with nullcontext() if args.cuda_graphs else defer_dependency_imports():
        return _create_decider(args, stored_work, suppress_warnings)


def _create_decider(
    args: Namespace, stored_work: "StoredWork", suppress_warnings: bool
) -> "Decider":
    import logging

    from levsgl.loading import connect_to_sglang, load

    logging.getLogger("levsgl").disabled = suppress_warnings
    common_options = {
        "calibration": get_calibration_source(args),
        "prompt_format": args.format,
        "stored_work": stored_work,
    }
    if args.sglang is not None:
        _reject_options(args, "--sglang", *_EMBEDDED_OPTION_NAMES)
        return connect_to_sglang(
            args.sglang, low_url=args.sglang_low, tokenizer=args.tokenizer, **common_options
        )
    _reject_options(args, "the embedded engine", *_SGLANG_OPTION_NAMES)
    engine_options = {name: vars(args)[name] for name in _EMBEDDED_OPTION_NAMES}
    return load(args.model, **engine_options, **common_options)


def open_answerer(
    args: Namespace, stored_work: "StoredWork" = None, *, suppress_warnings: bool = False
) -> "IdentifiedAnswerer":
    if args.endpoint is None:
        _reject_options(args, "a model", "endpoint_key", "endpoint_model")
        return open_decider(args, stored_work, suppress_warnings=suppress_warnings)
    from levsgl.workflows.endpoint_client import EndpointClient

    _reject_options(
        args, "--endpoint", "calibration", "format", *_EMBEDDED_OPTION_NAMES, *_SGLANG_OPTION_NAMES
    )
    api_key = args.endpoint_key or os.environ.get("LEVSGL_ENDPOINT_KEY")
    return EndpointClient(args.endpoint, api_key, args.endpoint_model or "jev-latest")


def open_table(args: Namespace) -> "RecordReader":
    from levsgl.data.reader import RecordReader
    from levsgl.data.table_options import TableOptions

    return RecordReader(args.file, args.column, TableOptions(**_get_table_keywords(args)))


def read_task_files(args: Namespace, paths: Iterable[str]) -> "list[TaskItem]":
    from levsgl.data.labels import read_tasks

    return read_tasks(
        *paths,
        questions=args.questions,
        column=args.column,
        first_level=args.first_level,
        **_get_table_keywords(args),
    )


def read_items(args: Namespace) -> "list[TaskItem]":
    from levsgl.data.tasks import sample_items

    return sample_items(read_task_files(args, args.tasks), args.sample, args.seed)


def read_saved_identity(args: Namespace) -> "ModelIdentity | None":
    """Return the identity of the run that `--save` resumes, if there is one."""
    from levsgl.evaluation.runs import read_run_source

    if args.save and Path(args.save).is_file() and Path(args.save).stat().st_size:
        return read_run_source(args.save).identity
    return None


def get_run_path(args: Namespace, answerer: "IdentifiedAnswerer") -> Path | None:
    """Return `--save` or `--reuse`, or else the cache file for this model, if it can have one."""
    from levsgl.evaluation.runs import RunSource, get_default_run_path, migrate_default_run

    if path := vars(args).get("save") or vars(args).get("reuse"):
        return Path(path)
    source = RunSource(answerer.identity, args.effort, args.orders)
    migrate_default_run(source)
    return get_default_run_path(source)


def _reject_options(args: Namespace, target: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise LevsglError(f"--{name.replace('_', '-')} does not apply to {target}")
