"""`jaxcl run` and `jaxcl list`."""

import inspect
import sys
import textwrap
from collections.abc import Sequence

import jaxcl
from jaxcl._checks import check_choice
from jaxcl.benchmarks.config import get_config
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.benchmarks.runner import prepare_run
from jaxcl.cli.arguments import describe_flags, parse_run
from jaxcl.cli.progress import finish_run
from jaxcl.methods import METHODS
from jaxcl.reporting import tables
from jaxcl.training.results import FILE_NAME

_USAGE = """\
Continual learning without forgetting.

  jaxcl run          A short demo: LMSP beside plain fine-tuning.
  jaxcl run FLAGS    Train one method on one benchmark.
  jaxcl list         Show the benchmarks, the methods and their settings.

Flags of `jaxcl run`:
{flags}

Any setting can be changed too, as in --config.method.rank=10 or --config.protocol.batch_size=20."""


def _run(arguments: Sequence[str]) -> None:
    requests = [parse_run(arguments)]
    if not arguments:
        requests.append(parse_run(["--method=finetune"]))
    runs = [
        prepare_run(
            r.benchmark, r.method, r.config, seed=r.seed, data_dir=r.data_dir, download=r.download
        )
        for r in requests
    ]
    results = [finish_run(run, r.workdir) for run, r in zip(runs, requests, strict=True)]
    for result in results:
        print(f"\n{tables.accuracy_matrix(result)}")
    print(f"\n{tables.summary_table(results)}\n")
    for request in requests:
        print(f"Results: {request.workdir / FILE_NAME}")

    from jaxcl.reporting.figures import save_accuracy_figure  # Matplotlib is slow to import.

    figure_path = requests[0].workdir / "accuracy.png"
    save_accuracy_figure(results, figure_path)
    print(f"Figure:  {figure_path}")


def _list(arguments: Sequence[str]) -> None:
    if arguments:
        raise ValueError(f"`jaxcl list` takes no arguments, got {arguments[0]!r}.")

    def entry(name: str, summary: str, settings: dict[str, object]) -> None:
        print(f"  {name:<18}{summary}")
        line = " ".join(f"{key}={value}".replace(" ", "") for key, value in settings.items())
        for wrapped in textwrap.wrap(line, 80):
            print(" " * 20 + wrapped)

    print("Benchmarks (--benchmark=NAME), with their settings (--config.protocol.SETTING=VALUE):")
    for name, benchmark in BENCHMARKS.items():
        entry(name, benchmark.summary, get_config(name, "finetune").protocol.to_dict())
    print(
        "\nMethods (--method=NAME), with their settings on pmnist (--config.method.SETTING=VALUE):"
    )
    for name, factory in METHODS.items():
        summary = (inspect.getdoc(factory) or "").partition("\n")[0]
        entry(name, summary, get_config("pmnist", name).method.to_dict())


_COMMANDS = {"run": _run, "list": _list}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, without the program's name, and returns the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(_USAGE.format(flags=describe_flags()))
        return 0
    if arguments == ["--version"]:
        print(f"jaxcl {jaxcl.__version__}")
        return 0
    try:
        check_choice("command", arguments[0], _COMMANDS)
        _COMMANDS[arguments[0]](arguments[1:])
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"jaxcl: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxcl: interrupted.", file=sys.stderr)
        return 130
    return 0
