"""Downloads data sets from their publishers, and verifies their checksums."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from jaxcl._data.published import batches, idx
from jaxcl.errors import InputError


class Remote(NamedTuple):
    """A file to download, its size in bytes, and the SHA-256 that it must have."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        """The file's name."""
        return self.url.rpartition("/")[2]


def _remotes(site: str, names: Sequence[str], *checks: tuple[int, str]) -> list[Remote]:
    """Returns the files `names` on a site, given the size and SHA-256 of each, in that order."""
    return [Remote(f"{site}/{name}", *check) for name, check in zip(names, checks, strict=True)]


# These are the files that tensorflow-datasets 4.9.10 lists. It takes MNIST from the CVDF's mirror.
REMOTES = {
    "mnist": _remotes(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        idx.FILES,
        (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ),
    "fashion_mnist": _remotes(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        idx.FILES,
        (26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        (29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        (4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        (5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ),
    "cifar10": _remotes(
        "https://www.cs.toronto.edu/~kriz",
        ["cifar-10-binary.tar.gz"],
        (170_052_171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    ),
    "cifar100": _remotes(
        "https://www.cs.toronto.edu/~kriz",
        ["cifar-100-binary.tar.gz"],
        (168_513_733, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
    ),
    "svhn": _remotes(
        "http://ufldl.stanford.edu/housenumbers",
        batches.SVHN_FILES,
        (182_040_794, "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8"),
        (64_275_384, "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b"),
    ),
}


def fetch(remote: Remote, folder: Path) -> None:
    """Downloads a file into `folder`. A failed or corrupt download leaves no file behind."""
    import pooch

    def transfer(url: str, path: str, registry: None) -> None:
        # Pooch leaves its own progress bar open after a failure, which garbles the error message.
        with tqdm(desc=remote.name, total=remote.size, unit="B", unit_scale=True) as bar:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16)(url, path, registry)

    advice = f"Try again, or put {remote.name} in {folder} yourself."
    try:
        pooch.retrieve(remote.url, remote.sha256, remote.name, folder, downloader=transfer)
    except OSError as error:  # The exceptions of `requests` derive from OSError.
        raise FileNotFoundError(f"Cannot download {remote.url}: {error}. {advice}") from error
    except ValueError as error:
        raise InputError(f"{remote.url} came with the wrong checksum. {advice}") from error
