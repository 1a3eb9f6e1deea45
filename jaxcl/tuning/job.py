"""A whole tune: it reads and checks everything, and then collects, trains, reports and writes."""

import dataclasses
import functools
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxcl
from jaxcl import pretrained
from jaxcl._utils.checks import check_interval
from jaxcl._utils.files import check_unused, local_path, new_folder, write_text
from jaxcl.errors import InputError, NoRoomWarning
from jaxcl.tuning import kept, placement, protection, reading, report, rows, taught, training
from jaxcl.tuning.cache import digest
from jaxcl.tuning.options import Options
from jaxcl.tuning.workdir import CHECKPOINT, working_towards

PathLike = str | os.PathLike[str]

REPORT = "jaxcl_report.json"
_WINDOW, _MAX_LENGTH, _STEP_TOKENS, _MIN_STEPS = 256, 1024, 1024, 50


class Job(NamedTuple):
    """All that is known before the weights are read. `limits` has the model's own sources first."""

    examples: list[rows.Example]
    held_out: list[rows.Example]
    packed: rows.Rows
    sources: list[kept.Source]
    limits: list[float]
    schedule: training.Schedule


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _path(path: PathLike) -> Path:
    return local_path("A file", path).expanduser()


def prepare(model: pretrained.LanguageModel, files: Sequence[Path], options: Options) -> Job:
    """Reads the files and plans the steps, for a model that needs only its shapes."""
    context = model.design.context
    window, longest = (options.max_length or min(x, context) for x in (_WINDOW, _MAX_LENGTH))
    check_interval("max_length", longest, f"[2, {context}]")
    read = functools.partial(reading.read_examples, window=window, max_length=longest)
    examples = [example for file in files for example in read(file, model.tokenizer)]
    examples, held_out = reading.hold_out(examples, options.held_out)
    packed = rows.pack(examples, min(window, sum(len(example.tokens) for example in examples)))

    own, sources = kept.own_sources(model), taught.sources(model)
    limits = [options.max_kl] * sum(1 + source.is_respaced for source in (*own, *sources))
    for index, file in enumerate(options.keep):
        sources += (found := kept.file_sources(model, _path(file), longest))
        limits += [options.keep_kl[index] if options.keep_kl else options.max_kl] * len(found)

    count, length = packed.tokens.shape
    size = options.batch_size or min(count, max(_STEP_TOKENS // length, jax.device_count()))
    probed = sum(source.budgets[0] for source in (*own, *sources))
    plan = placement.plan(model, lora_rank=options.lora_rank, shape=(size, length), probed=probed)
    steps = options.steps or max(_MIN_STEPS, -(-count // size))
    rate = options.learning_rate or (2 if options.lora_rank else 0.2) / model.design.width
    schedule = training.Schedule(steps, rate, size, plan.rows, plan.remat, options.seed)
    return Job(examples, held_out, packed, sources, limits, schedule)


def _write_report(path: Path, result: report.Report) -> None:
    write_text(path, json.dumps(dataclasses.asdict(result), indent=1) + "\n")


def _check_paths(
    model: PathLike, files: Sequence[Path], keep: Sequence[Path], output: Path
) -> None:
    if not files or Path(model).is_file():
        raise InputError("Give the model's name or folder first, and then the files to learn from.")
    if both := {path.resolve() for path in files} & {path.resolve() for path in keep}:
        raise InputError(f"{both.pop()} cannot be both learnt and kept as it is.")
    check_unused(output)
    if output == Path.cwd() or output.is_mount():  # The finished folder takes its place.
        raise InputError(f"{output} cannot be replaced. Name a new folder within it.")


def _run(
    base: pretrained.LanguageModel, job: Job, options: Options, workdir: Path, output: Path
) -> report.Report:
    dtype, base.dtype = base.dtype, jnp.float32  # Only the gradients are taken in bfloat16.
    _say("Sampling the text to keep and collecting its curvature, unless they are cached.")
    samples, curvature = protection.collect_kept(base, job.sources, workdir)
    given = samples[len(samples) - len(job.sources) :]  # The model's own come first.
    for source, (name, one) in zip(job.sources, given, strict=True):
        _say(f"The probe of {name} has {len(one.probe):,} of its {len(source.seeds):,} inputs.")
    _say(f"The KL is measured on: {'; '.join(name for name, _ in samples)}.")
    key, rank = jax.random.key(options.seed), options.lora_rank
    model = base.with_lora(key, rank=rank) if rank else base.merged()
    probed = [rows.batches(base, one.probe) for _, one in samples]
    protected = protection.protect(model, curvature, probed, job.limits)
    del curvature  # It has a copy of the weights.
    model.dtype, checkpoints = dtype, (workdir / CHECKPOINT, options.checkpoint_interval)
    model, measured = training.train(model, job.packed, protected, job.schedule, *checkpoints)
    del protected
    model = model.merged()
    model.dtype, model.remat = base.dtype, False

    _say("Measuring the change, and recording what later tunes must keep.")
    models, seeds = (base, model), [(example, 0) for example in job.examples]
    some, more = ([example for example, _ in kept.take(seeds, 0, n)] for n in (1024, 4096))
    result = report.Report(
        job.schedule.steps,
        len(job.examples),
        len(job.held_out),
        report.losses(models, some),
        report.losses(models, job.held_out),
        *report.drifts(models, samples, job.limits, measured),
    )
    curvature = protection.add_curvature(
        model, rows.batches(model, more), taught.read_curvature(base)
    )
    with new_folder(output) as folder:
        model.save(folder)
        if path := taught.write(folder, curvature, [*taught.read_examples(base), more]):
            _say(f"For that, examples are kept in {path}. None is in the model's folder.")
        _write_report(folder / REPORT, dataclasses.replace(result, changes=[]))
        _write_report(output.with_name(f"{output.name}.report.json"), result)
    return result


def tune(model: PathLike, *data: PathLike, output: PathLike, **options: Any) -> report.Report:
    """Fine-tunes a language model within a limit on forgetting, as `jaxcl tune` does.

    It trains the matrices of the blocks. Called again after a kill, it resumes exactly.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        *data: Files of plain text, or of JSONL with "text", "prompt" and "completion", or
            "messages".
        output: A new folder for the tuned model. The `Report` is saved beside it.
        **options: Any of the `Options`.

    Raises:
        InputError: Before any work, if a line of data is bad, `output` exists, or the model will
            not fit the devices.
    """
    chosen, files, output = Options(**options), list(map(_path, data)), _path(output).resolve()
    _check_paths(model, files, keep := list(map(_path, chosen.keep)), output)
    shapes = pretrained.load(model, weights=False)
    if output.is_relative_to(shapes.folder.resolve()):
        raise InputError(f"The output must be outside the model's own folder, {shapes.folder}.")
    job = prepare(shapes, files, chosen)
    _say(f"Examples: {len(job.examples):,} to train on, and {len(job.held_out):,} held out.")

    with jax.default_device(jax.devices("cpu")[0]):  # One accelerator may not hold it whole.
        base = pretrained.load(model, revision=shapes.origin.revision)
    settings = dataclasses.replace(chosen, keep=keep, checkpoint_interval=0)
    plan = vars(settings), job.schedule.batch_size, job.limits
    identity = digest(jaxcl.__version__, base.origin.digests, files, plan)
    with working_towards(output, identity) as workdir, jax.set_mesh(placement.make_mesh()):
        base = placement.placed(base)
        with warnings.catch_warnings(action="ignore", category=NoRoomWarning):  # Norms are frozen.
            return _run(base, job, chosen, workdir, output)
