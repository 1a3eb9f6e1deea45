"""The `jaxcl` command."""

from jaxcl.cli.commands import main

__all__ = ["main"]
