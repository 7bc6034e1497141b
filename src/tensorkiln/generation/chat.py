"""Renders a chat template as transformers does, in jinja2's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tensorkiln.base.errors import InputError, ModelError


class ChatTemplate:
    """Turns messages into the text that the model was trained to answer."""

    def __init__(self, source: str, path: Path, special_tokens: Mapping[str, str]) -> None:
        self._path = path
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source, dict(special_tokens))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" in its line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise ModelError(f"The chat template in {path} is broken{line}: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            text = self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except InputError:
            raise
        except Exception as error:  # A template is a program, so it can fail in any way.
            raise ModelError(
                f"The chat template in {self._path} fails on these messages: "
                f"{type(error).__name__}: {error}"
            ) from None
        if not text:
            raise ModelError(f"The chat template in {self._path} gives no text for these messages.")
        return text


class _GenerationTag(Extension):
    """Reads `{% generation %}`, which only marks the assistant's words for training."""

    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces jinja2's filter, which escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
