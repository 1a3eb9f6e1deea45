"""Finds a benchmark's data set in a folder, and reads it in whichever format it has there."""

from collections.abc import Iterator
from pathlib import Path

from jaxcl._data import tfds
from jaxcl._data.dataset import Dataset
from jaxcl._data.published import downloads, idx, npz
from jaxcl._data.published.catalog import CATALOG, IDX, Format
from jaxcl._utils.files import local_path
from jaxcl.errors import InputError


def load_dataset(name: str, data_dir: Path, *, download: bool = False) -> Dataset:
    """Reads a data set from its publisher's files, an `.npz` file or a prepared TFDS folder.

    Args:
        name: One of "demo_digits", "mnist", "fashion_mnist", "notmnist", "cifar10", "cifar100",
            "svhn", "mini_imagenet" and "tiny_imagenet".
        data_dir: The data set's folder, or the one above it.
        download: Whether to fetch MNIST, Fashion-MNIST, CIFAR or SVHN into `data_dir / name` if it
            is not found. Nothing else uses the network.

    Returns:
        The data set. If its numbers of images are not the official ones, its `source` says so.

    Raises:
        FileNotFoundError: If files are missing or cannot be downloaded.
        InputError: If a file is damaged, or is not of this data set.
    """
    if name == "demo_digits":
        return npz.read_demo_digits()
    if name not in CATALOG:
        raise InputError(f"There is no data set {name!r}, only demo_digits, {', '.join(CATALOG)}.")
    data_dir = local_path("data_dir", data_dir).expanduser()
    dataset = _read(name, data_dir)
    if dataset is None and download and name in downloads.REMOTES:
        _download(name, data_dir / name)
        dataset = _read(name, data_dir)
    if dataset is None:
        raise FileNotFoundError(_missing_files_message(name, data_dir))

    counts = len(dataset.train.labels), len(dataset.test.labels)
    official = CATALOG[name].spec.counts
    if counts == official:
        return dataset
    note = "{:,} training and {:,} test images, not the official {:,} and {:,}"
    return dataset._replace(source=f"{dataset.source} ({note.format(*counts, *official)})")


def _candidates(name: str, data_dir: Path) -> Iterator[tuple[Format, Path]]:
    """Yields the formats and folders in which to look for a data set, in order of preference."""
    entry = CATALOG[name]
    archive = Format(".npz file", (f"{name}.npz",), npz.read)
    for formats in (entry.formats, [archive], entry.last_formats):
        for outer in (name, *entry.aliases, "."):
            for fmt in formats:
                for folder in (data_dir / outer / fmt.folder, data_dir / outer):
                    # In a folder with another name, IDX files may be MNIST or Fashion-MNIST.
                    is_ambiguous = fmt is IDX and outer == "."
                    if not is_ambiguous or idx.identify(folder) == entry.spec.title:
                        yield fmt, folder


def _read(name: str, data_dir: Path) -> Dataset | None:
    entry = CATALOG[name]
    for fmt, folder in _candidates(name, data_dir):
        paths = [path for file in fmt.files if (path := fmt.find(folder, file))]
        if len(paths) == len(fmt.files):
            if fmt in entry.last_formats and tfds.find(data_dir, entry.tfds_name or name):
                break
            return Dataset(*fmt.read(paths, entry.spec), f"{entry.spec.title} {fmt.name}")
    if builder_dir := tfds.find(data_dir, entry.tfds_name or name):
        return tfds.read(builder_dir, entry.spec)
    return None


def _download(name: str, folder: Path) -> None:
    find = CATALOG[name].formats[0].find
    for remote in downloads.REMOTES[name]:
        if not find(folder, remote.name):
            downloads.fetch(remote, folder)


def _missing_files_message(name: str, data_dir: Path) -> str:
    entry, remotes = CATALOG[name], downloads.REMOTES.get(name, ())
    title = entry.spec.title
    option = ", or pass --download" if remotes else ""
    for fmt, folder in _candidates(name, data_dir):
        missing = [file for file in fmt.files if not fmt.find(folder, file)]
        # A lone train/ in `data_dir` could belong to any data set.
        if len(missing) < len(fmt.files) and (remotes or folder != data_dir):
            return f"{title} is incomplete. Put {', '.join(missing)} in {folder}{option}."
    files = ", ".join(
        [remote.name for remote in remotes] or (entry.last_formats or entry.formats)[0].files
    )
    message = f"{title} is not in {data_dir}. Put {files} in {data_dir / name}{option}."
    if entry.tfds_name:
        message += f" TFDS's {entry.tfds_name} can also be read, but preparing it needs TensorFlow."
    return message
