"""Writes small random data sets in their publishers' layouts."""

import gzip
import struct

import numpy as np
import scipy.io
from PIL import Image

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._scenarios.builders import Design, split_stream
from jaxcl._scenarios.scenario import Normalization, run_keys

# The shape of an image, and the number of classes.
SIZES = {
    "mnist": ((28, 28), 10),
    "fashion_mnist": ((28, 28), 10),
    "notmnist": ((28, 28), 10),
    "cifar10": ((32, 32, 3), 10),
    "cifar100": ((32, 32, 3), 100),
    "svhn": ((32, 32, 3), 10),
    "mini_imagenet": ((84, 84, 3), 100),
    "tiny_imagenet": ((64, 64, 3), 200),
}


def random_parts(name, *, train_per_class, test_per_class):
    """Training and test examples: a pattern per class, under noise, in a random order."""
    shape, classes = SIZES[name]
    rng = np.random.default_rng(list(name.encode()))
    patterns = rng.integers(0, 192, (classes, *shape), np.uint8)

    def part(per_class):
        labels = rng.permutation(np.arange(classes, dtype=np.uint8).repeat(per_class))
        noise = rng.integers(0, 64, (len(labels), *shape), np.uint8)
        return Examples(patterns[labels] + noise, labels)

    return part(train_per_class), part(test_per_class)


def image_stream(network, *, tasks=2, width=2, side=8, augment=False):
    """Tasks of two classes, each with eight training images."""
    parts = random_parts("cifar10", train_per_class=8, test_per_class=4)
    dataset = Dataset(
        *(Examples(images[:, :side, :side], labels) for images, labels in parts), "noise"
    )
    norms = (Normalization((0.5,) * 3, (0.25,) * 3),)
    design = Design(network, norms, classes=10, tasks=5, augment=augment)
    settings = {"evaluate_on": "test", "validation_share": 0.0, "max_images": 0}
    return split_stream(run_keys(0)[0], [dataset], design, tasks=tasks, width=width, **settings)


def write_dataset(name, data_dir, *, train_per_class, test_per_class):
    """Writes every class of a data set into `data_dir / name`, and returns the two parts.

    miniImageNet's layout has no split: a sixth of each class, and at least one image, is read back
    as test data. It and TinyImageNet are JPEGs, which change the pixels.
    """
    train, test = random_parts(name, train_per_class=train_per_class, test_per_class=test_per_class)
    folder = data_dir / name
    folder.mkdir(parents=True, exist_ok=True)
    _WRITERS[name](folder, train, test)
    return train, test


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, train, test, *, suffix=".gz", encode=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", train), ("t10k", test)):
        (folder / f"{name}-images-idx3-ubyte{suffix}").write_bytes(encode(idx(part.images)))
        (folder / f"{name}-labels-idx1-ubyte{suffix}").write_bytes(encode(idx(part.labels)))


def planes(images):
    """CIFAR's rows: all red pixels, then all green, then all blue."""
    return np.hstack([images[..., colour].reshape(len(images), -1) for colour in range(3)])


def cifar10_batches(train, test):
    batches = zip(*(np.array_split(array, 5) for array in train), strict=True)
    return {f"data_batch_{i}": Examples(*b) for i, b in enumerate(batches, 1)} | {
        "test_batch": test
    }


def _write_cifar10(folder, train, test):
    (folder := folder / "cifar-10-batches-bin").mkdir(exist_ok=True)
    for name, (images, labels) in cifar10_batches(train, test).items():
        np.column_stack([labels, planes(images)]).tofile(folder / f"{name}.bin")


def _write_cifar100(folder, train, test):
    (folder := folder / "cifar-100-binary").mkdir(exist_ok=True)
    for name, (images, labels) in (("train", train), ("test", test)):
        np.column_stack([labels // 5, labels, planes(images)]).tofile(folder / f"{name}.bin")


def _write_svhn(folder, train, test):
    for name, (images, labels) in (("train", train), ("test", test)):
        arrays = {"X": images.transpose(1, 2, 3, 0), "y": np.where(labels, labels, 10)[:, None]}
        scipy.io.savemat(folder / f"{name}_32x32.mat", arrays)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def wnid(label):
    return f"n{1_000_000 + 37 * int(label):08}"


def _write_notmnist(folder, train, test):
    for name, part in (("Train", train), ("Test", test)):
        for index, (image, label) in enumerate(zip(*part, strict=True)):
            save_image(folder / name / "ABCDEFGHIJ"[label] / f"{index:06}.png", image)


def _write_mini_imagenet(folder, train, test):
    examples = [*zip(*train, strict=True), *zip(*test, strict=True)]
    for index, (image, label) in enumerate(examples):
        save_image(folder / wnid(label) / f"{wnid(label)}{index:08}.jpg", image)


def _write_tiny_imagenet(folder, train, test):
    folder /= "tiny-imagenet-200"
    for index, (image, label) in enumerate(zip(*train, strict=True)):
        save_image(folder / "train" / wnid(label) / "images" / f"{wnid(label)}_{index}.JPEG", image)
    lines = []
    for index, (image, label) in enumerate(zip(*test, strict=True)):
        save_image(folder / "val" / "images" / f"val_{index}.JPEG", image)
        lines.append(f"val_{index}.JPEG\t{wnid(label)}\t0\t0\t63\t63\n")
    (folder / "val" / "val_annotations.txt").write_text("".join(lines))


_WRITERS = {
    "mnist": write_idx,
    "fashion_mnist": write_idx,
    "notmnist": _write_notmnist,
    "cifar10": _write_cifar10,
    "cifar100": _write_cifar100,
    "svhn": _write_svhn,
    "mini_imagenet": _write_mini_imagenet,
    "tiny_imagenet": _write_tiny_imagenet,
}
