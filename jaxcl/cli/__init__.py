"""The `jaxcl` command."""

from jaxcl.cli.subcommands import main

__all__ = ["main"]
