"""Implements `jaxcl run`, `jaxcl report` and `jaxcl list`, and reports every command's errors."""

import contextlib
import functools
import inspect
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict
from tqdm import tqdm

import jaxcl
from jaxcl._utils.checks import check_choice
from jaxcl._utils.files import write_text
from jaxcl.benchmarks.protocols import BENCHMARKS, SCENARIOS, find_benchmark
from jaxcl.cli import classifiers
from jaxcl.cli.arguments import Request, parse_common, parse_report, parse_run
from jaxcl.cli.flag_sets import describe_flags, learn_flags, predict_flags, report_flags, tune_flags
from jaxcl.cli.jax_setup import caching_in, on_all_devices
from jaxcl.cli.predictions import predict
from jaxcl.cli.progress import Stopped, finish_with_progress
from jaxcl.cli.tuning import tune
from jaxcl.errors import InputError, NotFiniteError
from jaxcl.methods import METHODS
from jaxcl.reporting.cells import printable
from jaxcl.reporting.groups import find_results, sort_results
from jaxcl.reporting.tables import Results, accuracy_matrix, results_table
from jaxcl.runs.identity import default_workdir, settings_of
from jaxcl.runs.results import FILE_NAME
from jaxcl.runs.settings import get_config
from jaxcl.training.processes import agreed, is_first_process

_USAGE = """\
Continual learning without forgetting.

  jaxcl learn MODEL DATA...     Make a classifier of photos, texts or vectors, or add to it.
  jaxcl predict MODEL FILE...   Label files with a classifier or a finished run, as CSV.
  jaxcl evaluate MODEL DATA...  Show a classifier's accuracy, recalls and confusions.
  jaxcl classes MODEL           List its classes.
  jaxcl merge MODEL OTHER...    Add other classifiers to it.
  jaxcl remove MODEL CLASS...   Remove classes from it.
  jaxcl rename MODEL OLD NEW    Rename a class, or join two.

  jaxcl tune MODEL DATA...      Fine-tune a language model within a limit. Run it again to resume.

  jaxcl run                     A short demo: LMSP beside plain fine-tuning.
  jaxcl run FLAGS               Train a method on a benchmark or your data. Run it again to resume.
  jaxcl report DIR...           Compare the runs in folders, here and in a file.
  jaxcl list                    Show the benchmarks, the methods and their settings.

Flags of `jaxcl learn` (`jaxcl evaluate` takes all but the last):
{learn}

Flags of `jaxcl tune`:
{tune}

Flags of `jaxcl run` (the other commands take --traceback too):
{run}

Any setting can be changed too, as in --config.method.rank=10 or --config.protocol.batch_size=20.

Flags of `jaxcl predict`:
{predict}

Flags of `jaxcl report`:
{report}"""


def _print_results(finished: Sequence[tuple[Results, Path]]) -> None:
    rows: dict[str, list[Results]] = {}
    for result, _ in finished:
        rows.setdefault(result["method"], []).append(result)
        print(f"\n{accuracy_matrix(result)}")
    print(f"\n{results_table(rows).markdown()}\n")
    for _, workdir in finished:
        print(f"Results: {workdir / FILE_NAME}")

    from jaxcl.reporting.figures import accuracy_figure, as_png  # Matplotlib is slow to import.

    for index, (_, workdir) in enumerate(finished[: len(finished) // len(rows)]):
        figure = accuracy_figure({method: [runs[index]] for method, runs in rows.items()})
        (workdir / "accuracy.png").write_bytes(as_png(figure))
        print(f"Figure:  {workdir / 'accuracy.png'}")


def _report(arguments: Sequence[str]) -> None:
    folders, output, form = parse_report(arguments)
    sections = sort_results(find_results(folders))
    for section in sections:
        print(printable(f"{section.title}: {section.note}"), end="\n\n")
        print(results_table(section.rows).markdown(), end="\n\n")
    write_text(output, form.write(sections))
    print(f"Report: {output}")


def _finish_seeds(request: Request) -> Iterator[tuple[Results, Path]]:
    """Trains, resumes or reads the run of each seed, and yields its results and folder."""
    values = request.values
    options = {"interval": values.checkpoint_interval, "tensorboard": values.tensorboard}
    for seed, workdir in request.seeds.items():
        prepare = functools.partial(request.prepare, seed=seed)
        run = agreed("settings or data", prepare, lambda run: settings_of(run.identity))
        workdir = workdir or default_workdir(Path("runs"), run.identity)
        yield finish_with_progress(run, workdir, **options), workdir


def _run(arguments: Sequence[str]) -> None:
    first = parse_run(arguments)
    others = [] if arguments else [parse_run(["--method=finetune"])]
    is_parallel = first.values.parallel or first.cluster is not None
    devices = on_all_devices(first.cluster) if is_parallel else contextlib.nullcontext()
    with devices, caching_in(first.values.compilation_cache):
        finished = [run for request in (first, *others) for run in _finish_seeds(request)]
    if is_first_process():
        _print_results(finished)


def _list(arguments: Sequence[str]) -> None:
    if arguments:
        raise InputError(f"`jaxcl list` takes no arguments, got {arguments[0]!r}.")

    def entry(name: str, summary: str, settings: ConfigDict) -> None:
        print(f"  {name:<18}{summary}")
        pairs = (f"{key}={value}".replace(" ", "") for key, value in settings.to_dict().items())
        for line in textwrap.wrap(" ".join(pairs), 80):
            print(" " * 20 + line)

    print("Benchmarks (--benchmark=NAME), with their settings (--config.protocol.SETTING=VALUE):")
    for name, benchmark in BENCHMARKS.items():
        entry(name, benchmark.summary, get_config(name, "finetune").protocol)
    print("\nYour own data (--dataset=PATH --scenario=NAME), with its settings likewise:")
    for name, protocol in SCENARIOS.items():
        entry(name, find_benchmark(protocol).summary, get_config(protocol, "finetune").protocol)
    print("\nMethods (--method=NAME), with their pmnist settings (--config.method.SETTING=VALUE):")
    for name, factory in METHODS.items():
        summary = (inspect.getdoc(factory) or "").partition("\n")[0]
        entry(name, summary, get_config("pmnist", name).method)


_COMMANDS = {
    "run": _run,
    "predict": predict,
    "report": _report,
    "list": _list,
    "tune": tune,
    "learn": classifiers.learn,
    "evaluate": classifiers.evaluate,
    "classes": classifiers.classes,
    "merge": classifiers.merge,
    "remove": classifiers.remove,
    "rename": classifiers.rename,
}


def _print_message(message: object) -> None:
    """Prints a message on one line, and then any indented lines of code that end it."""
    text, *code = str(message).split("\n    ")
    lines = (printable(line) for line in (" ".join(text.split()), *code))
    tqdm.write("jaxcl: " + "\n".join(lines), file=sys.stderr)


def _print_error(error: Exception, *, show_traceback: bool) -> None:
    summary = str(error).strip().partition("\n")[0].rstrip(".")
    # XLA's status for it depends on where it runs out, and JAX may pass it on as a ValueError.
    is_exhausted = re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE)
    if isinstance(error, InputError | NotFiniteError | flags.Error | OSError):
        _print_message(error)
    elif show_traceback:
        traceback.print_exception(error)
    elif isinstance(error, MemoryError) or is_exhausted:
        _print_message(f"out of memory. Try a narrower network or smaller batches. {summary}")
    else:
        _print_message(
            f"unexpected {type(error).__name__}: {summary}. Add --traceback to see where."
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, without the program's name, and returns the exit status."""
    show_traceback, arguments = False, list[str]()
    try:
        show_traceback, arguments = parse_common(sys.argv[1:] if argv is None else argv)
        if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
            others = {"learn": learn_flags(), "predict": predict_flags(), "report": report_flags()}
            others["tune"] = tune_flags()
            described = {name: describe_flags(values) for name, values in others.items()}
            print(_USAGE.format(run=describe_flags(), **described))
        elif arguments == ["--version"]:
            print(f"jaxcl {jaxcl.__version__}")
        else:
            check_choice("command", arguments[0], _COMMANDS)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _print_message(
                    f"warning: {message}"
                )
                _COMMANDS[arguments[0]](arguments[1:])
    except Exception as error:
        _print_error(error, show_traceback=show_traceback)
        return 1
    except KeyboardInterrupt as stop:
        advice = (
            " Run the same command again to resume." if arguments[:1] in (["run"], ["tune"]) else ""
        )
        _print_message(f"stopped.{advice}")
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    return 0
