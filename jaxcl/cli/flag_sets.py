"""Defines the flags of each subcommand."""

import functools
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from jaxcl._data.forms import DEFAULT_IMAGE_SIZE
from jaxcl._utils.files import local_path
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import SCALES, SCENARIOS
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods import METHODS
from jaxcl.reporting.documents import FORMATS
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL

# Flags that are short for --config.protocol.NAME.
PROTOCOL_FLAGS = ("tasks", "epochs", "shuffle_classes")


def common_flags() -> flags.FlagValues:
    """Returns a new set of flags, with those that every subcommand takes."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_bool("traceback", False, "Show the traceback of an unexpected error.", values)
    return values


def run_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl run`, other than `--config.*`."""
    values = common_flags()
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    strings = functools.partial(flags.DEFINE_multi_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    switch = functools.partial(flags.DEFINE_bool, flag_values=values)
    strings("config", None, "A TOML, YAML or JSON file of flags. The command line overrides it.")
    string("benchmark", "demo", "One of the benchmarks that `jaxcl list` shows.")
    strings("dataset", None, "Your own data instead: an .npz file, a folder, or tfds:NAME.")
    string("scenario", "split", f"How your data is divided into tasks: {', '.join(SCENARIOS)}.")
    string("channels", None, "Your images' channel axis, if it is ambiguous: first or last.")
    integer("image_size", DEFAULT_IMAGE_SIZE, "Your images are shrunk to at most this side.")
    string("method", None, f"If not the scenario's: MODULE:FACTORY, {', '.join(METHODS)}.")
    string("network", None, "Your own Flax network, as MODULE:FACTORY.")
    switch("allow_task_id", False, "Tell the method the task, though the scenario does not.")
    string("preset", "tuned", f"The method's settings: {', '.join(PRESETS)}.")
    string("scale", "full", f"The protocol: {' or '.join(SCALES)}. The first is the published one.")
    integer("seed", 0, "The seed of the tasks, the initial weights and the order of batches.")
    string("seeds", None, "Several seeds instead, as in 0,1,2. Each runs in WORKDIR/seedN.")
    integer("tasks", None, "The number of tasks, if not the benchmark's.")
    integer("epochs", None, "Epochs per task, if not the benchmark's.")
    switch("shuffle_classes", False, "Let the seed order the classes of class-incremental tasks.")
    string("data_dir", "data", "The folder with the benchmark's data.")
    switch("download", False, "Fetch missing data from its publisher.")
    string("workdir", None, "The run's folder, if not runs/BENCHMARK-METHOD-HASH/seedN.")
    switch("tensorboard", False, "Also write TensorBoard events, in WORKDIR/tensorboard.")
    summary = "The seconds between checkpoints within a task."
    flags.DEFINE_float("checkpoint_interval", DEFAULT_INTERVAL, summary, flag_values=values)
    summary = "The folder for compiled code, if not ~/.cache/jaxcl/compiled. Empty turns it off."
    string("compilation_cache", None, summary)
    switch("parallel", False, "Shard batches and anchors across all devices.")
    string("coordinator", None, "For several hosts: the first host's HOST:PORT, or auto.")
    integer("processes", None, "The number of processes, with --coordinator=HOST:PORT.")
    integer("process_id", None, "The index of this process, from 0.")
    return values


def _define_inputs(values: flags.FlagValues, *, has_labels: bool) -> None:
    """Defines the flags that say how a classifier of `jaxcl learn` reads its data."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("backbone", None, "The pretrained model: a name on the Hugging Face Hub, or a folder.")
    if has_labels:
        string("label_column", None, "A table's column of labels, if not the last one's or label.")
    string("text_column", None, "A table's column of text, if not the last one's or text.")
    summary = "A table's columns of numbers, as in a,b,c, if not the last one's or all."
    flags.DEFINE_list("feature_columns", None, summary, values)


def evaluate_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl evaluate`."""
    _define_inputs(values := common_flags(), has_labels=True)
    return values


def learn_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl learn`."""
    summary = "The side in pixels to which images are resized, if not the backbone's own."
    flags.DEFINE_integer("image_size", None, summary, flag_values=(values := evaluate_flags()))
    return values


def predict_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl predict`."""
    values = common_flags()
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("output", None, "The .csv file to write, if not the standard output.")
    string("array", None, "The array to read from an .npz file that has several.")
    flags.DEFINE_multi_string("text", None, "A text to label. It may be repeated.", values)
    _define_inputs(values, has_labels=False)
    flags.DEFINE_integer("task", None, "For a run: the inputs' task, from 1.", flag_values=values)
    string("method", None, "MODULE:FACTORY again, if the run had your own method.")
    string("network", None, "MODULE:FACTORY again, if the run had your own network.")
    return values


def tune_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl tune`, whose defaults are those of `jaxcl.tuning.tune`."""
    values = common_flags()
    integer = functools.partial(flags.DEFINE_integer, default=None, flag_values=values)
    number = functools.partial(flags.DEFINE_float, default=None, flag_values=values)
    flags.DEFINE_string("output", None, "A new folder for the tuned model.", values)
    number("max_kl", help="The limit on the KL divergence in nats a token, if not 0.01.")
    flags.DEFINE_multi_string(
        "keep", None, "A file of texts or prompts to keep. It may be repeated.", values
    )
    flags.DEFINE_multi_float(
        "keep_kl", None, "Each such file's limit in turn, if not --max_kl.", flag_values=values
    )
    integer("steps", help="The number of steps, if not one epoch or 50, whichever is more.")
    number("learning_rate", help="The peak rate, if not 0.2 / width, or 2 / width for LoRA.")
    integer("lora_rank", help="Train adapters of this rank, and merge them at the end.")
    integer("batch_size", help="The rows of a step, if not those of 1,024 tokens.")
    integer("max_length", help="The most tokens in a row, if not 1,024, or 256 for plain text.")
    number("held_out", help="The share of the examples not to train on, if not 0.1.")
    integer("seed", help="The seed of the order of the rows, and of the adapters, if not 0.")
    number("checkpoint_interval", help="The seconds between checkpoints, if not 180.")
    return values


def report_flags() -> flags.FlagValues:
    """Returns the flags of `jaxcl report`."""
    values = common_flags()
    summary = f"One of {', '.join(FORMATS)}. By default that of --output, or html."
    flags.DEFINE_string("format", None, summary, values)
    summary = "The file to write, if not report.html or its like."
    flags.DEFINE_string("output", None, summary, values)
    return values


def describe_flags(values: flags.FlagValues | None = None) -> str:
    """Returns a line of help for each flag of `jaxcl run`, or for each own flag in `values`."""

    def describe(flag: flags.Flag) -> str:
        usage = f"--{flag.name}={'' if flag.default is None else flag.default}"
        return f"  {usage:<29}{flag.help.partition(';')[0]}"  # absl adds to a repeatable flag's.

    shown = values or run_flags()
    return "\n".join(describe(shown[name]) for name in shown if not values or name != "traceback")


def warn_of_repeats(values: flags.FlagValues) -> None:
    """Warns of each flag that was given twice, unless it takes several values."""
    for name, flag in ((name, values[name]) for name in values):
        if flag.present > 1 and name == flag.name and not isinstance(flag, flags.MultiFlag):
            JaxclWarning.emit(f"--{name} is given more than once, and only the last counts.")


def parse_words(values: flags.FlagValues, arguments: Sequence[str], usage: str) -> list[str]:
    """Parses the flags, and returns the other words, which must fit a usage like "cp A B..."."""
    _, *words = values(["jaxcl", *arguments])
    warn_of_repeats(values)
    if len(words) < (needed := usage.count(" ")) or (len(words) > needed and usage[-1] != "."):
        raise InputError(f"The command is `jaxcl {usage}`.")
    return words


def expand(name: str, path: str) -> Path:
    """Expands the "~" that a shell leaves in `--flag=~/folder`, and refuses a URL."""
    try:
        return local_path(name, path).expanduser()
    except RuntimeError as error:
        raise InputError(f"The home folder in {path} is unknown.") from error
