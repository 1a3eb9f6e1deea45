"""A language model's tokenizer, with its special tokens and its chat template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2.sandbox
import numpy as np

from jaxcl.errors import InputError
from jaxcl.pretrained.checkpoint import Checkpoint
from jaxcl.pretrained.tokenizer import read_tokenizer


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> jinja2.Template:
    """Compiles a template with what transformers offers it, in a sandbox since it is a download."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.date.today().strftime)
    # The tag "generation" only marks the answers.
    return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template))


class Tokenizer:
    """Turns texts and conversations into tokens, and back.

    Attributes:
        template: The chat template, or None if the model has none.
        stops: All tokens that end an answer.
        special: The text of each special token.
        size: The number of tokens.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = read_tokenizer(checkpoint)
        settings = checkpoint.settings("special_tokens_map.json", optional=True)
        settings.update(checkpoint.settings("tokenizer_config.json", optional=True))
        template = checkpoint.text("chat_template.jinja", optional=True)
        if isinstance(template := template or settings.get("chat_template"), list):
            template = {one["name"]: one["template"] for one in template}.get("default")
        self.template, self.size = template, self._tokenizer.get_vocab_size()
        self._names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        added = checkpoint.settings("tokenizer.json").get("added_tokens", ())
        special = (token["content"] for token in added if token["special"])
        self.special = {self._tokenizer.token_to_id(text): text for text in special}
        generation = checkpoint.settings("generation_config.json", optional=True)
        ends = [self._tokenizer.token_to_id(self._names.get("eos_token", ""))]
        for source in (checkpoint.config, generation):
            ends += np.ravel(source.get("eos_token_id", [])).tolist()
        self.stops = tuple(dict.fromkeys(token for token in ends if token is not None))

    @property
    def end(self) -> int:
        """The token that ends a text."""
        if not self.stops:
            raise InputError("the model's files name no eos_token, which would end a text")
        return self.stops[0]

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens, after any that the model expects at the start."""
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """Returns the text of tokens, special ones included."""
        return self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False)

    def chat(self, messages: Sequence[Mapping[str, Any]], *, prompt: bool = False) -> list[int]:
        """Returns a conversation's tokens. With `prompt`, they end where an answer would begin."""
        if self.template is None:
            raise InputError("The model has no chat template, and so cannot read messages.")
        values = {"tools": None, "documents": None, "add_generation_prompt": prompt, **self._names}
        try:
            text = _compiled(self.template).render(messages=messages, **values)
        except Exception as error:  # A template is a program.
            raise InputError(f"The chat template refuses these messages: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
