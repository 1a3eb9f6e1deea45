"""Lists a user's folders in the same order on all machines, without hidden and system files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcl._data.labels import natural_order
from jaxcl._utils.images import is_image
from jaxcl.errors import DataWarning, InputError

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


def entries(folder: Path) -> list[Path]:
    """Returns the files and folders that are directly in a folder."""
    paths = [
        p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FILES
    ]
    return sorted(paths, key=lambda path: natural_order(path.name))


def sub_folders(folder: Path) -> list[Path]:
    """Returns the folders that are directly in a folder."""
    return [path for path in entries(folder) if path.is_dir()]


def list_files(root: Path) -> list[Path]:
    """Returns the files at any depth, and follows symbolic links.

    Raises:
        InputError: If a link is broken or circular, or makes a folder appear twice.
    """
    visited: dict[Path, Path] = {}

    def walk(folder: Path) -> Iterator[Path]:
        if (first := visited.setdefault(folder.resolve(), folder)) != folder:
            raise InputError(f"{folder} and {first} are the same folder, by a link. Remove it.")
        for path in entries(folder):
            if not path.exists():
                raise InputError(f"{path} is a broken link. Mend or remove it.")
            if not path.is_dir():
                yield path
            elif folder.resolve().is_relative_to(path.resolve()):
                raise InputError(f"{path} is a circular link. Remove it.")
            else:
                yield from walk(path)

    return list(walk(root))


def warn_of_unread(paths: Sequence[Path], reason: str) -> None:
    """Warns that files are left out, if there are any, and names the first three."""
    if paths:
        names = ", ".join(map(str, paths[:3]))
        verb = "is" if len(paths) == 1 else "are"
        DataWarning.emit(f"{names} {verb} not read ({len(paths):,} in all): {reason}.")


def list_images(folder: Path) -> list[Path]:
    """Returns the images at any depth, of which there must be some, and warns of other files."""
    files = list_files(folder)
    warn_of_unread([file for file in files if not is_image(file)], "in a folder only images are")
    if not (images := list(filter(is_image, files))):
        raise InputError(f"{folder} holds no image.")
    return images
