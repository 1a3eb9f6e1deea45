"""Reads a user's own data: arrays, `.npz` files, folders of images and TFDS data sets."""
