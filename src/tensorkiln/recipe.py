"""Compiles a model for what is known of its inputs, or takes that build from the cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.garbage import rare_collections
from tensorkiln.base.input_facts import InputFacts
from tensorkiln.base.remembering import question_of
from tensorkiln.base.target import Target
from tensorkiln.caching.database_source import DatabaseSource
from tensorkiln.caching.model_source import ModelSource
from tensorkiln.caching.packages import build_setting, cached_package
from tensorkiln.runtime.manifest import Package
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.signature import InputShapes

if TYPE_CHECKING:
    from onnx import ModelProto

    from tensorkiln.database.store import Database


class Recipe(NamedTuple):
    """Holds all that it takes to compile a model again."""

    source: ModelSource
    target: Target
    input_shapes: InputShapes
    database: DatabaseSource | None = None
    threads: int | None = None
    state: Mapping[str, str] | str | None = None

    def kept(self) -> Recipe:
        """Returns a recipe that later changes to the caller's files and objects do not reach."""
        self.source.keep()
        shapes = _plain_shapes(self.input_shapes)
        return self._replace(
            input_shapes=self.input_shapes if shapes is None else shapes,
            state=dict(self.state) if isinstance(self.state, Mapping) else self.state,
        )

    def question(self, subject: str, *details: object) -> str | None:
        """Names something that follows from the model, its shapes, its state and the details."""
        shapes, state = _plain_shapes(self.input_shapes), _plain_state(self.state)
        return question_of(subject, self.source.digest, shapes, state, *details)

    def model_for(self, known: InputFacts, options: CompileOptions = NO_OPTIONS) -> Model:
        return Model(self.package_for(known, options), self.threads)

    def package_for(
        self,
        known: InputFacts,
        options: CompileOptions = NO_OPTIONS,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> Package:
        @rare_collections()
        def build() -> Package:
            from tensorkiln.from_onnx import compile_model
            from tensorkiln.pipeline import no_progress

            return compile_model(
                self.source.loaded(),
                self.target,
                self.input_shapes,
                known=known,
                options=options,
                database=self.records(),
                progress=progress or no_progress,
                state=self.state,
            ).package

        # Calibration data may be an iterator, which naming it would use up.
        return build() if options else self.cached(build, "package", known)

    def cached(self, build: Callable[[], Package], subject: str, detail: object) -> Package:
        """Returns the result of `build`, which depends only on this recipe and on `detail`."""
        if self.source.digest is None:
            return build()
        records = self.database.digest if self.database else ""
        question = self.question(subject, build_setting(self.target), records, detail)
        return cached_package(question, build)

    def records(self) -> Database | None:
        return self.database.opened() if self.database else None


def recipe_for(
    model: Path | bytes | ModelProto,
    target: Target,
    input_shapes: InputShapes | None,
    database: Path | None = None,
    threads: int | None = None,
    state: Mapping[str, str] | str | None = None,
) -> Recipe:
    records = None if database is None else DatabaseSource(database)
    shapes = {} if input_shapes is None else input_shapes
    return Recipe(ModelSource(model), target, shapes, records, threads, state)


def _plain_shapes(shapes: Any) -> dict[str, tuple[int | None, ...]] | None:
    """Returns the shapes as Python's own values, or None if the compiler will refuse them."""
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        return None
    try:
        return {name: tuple(map(_plain_size, shape)) for name, shape in shapes.items()}
    except TypeError:
        return None


def _plain_size(size: Any) -> int | None:
    return None if size is None or operator.index(size) == -1 else int(operator.index(size))


def _plain_state(state: Any) -> list[Any] | None:
    if not isinstance(state, Mapping):
        return [state] if isinstance(state, str | None) else None
    is_text = all(isinstance(name, str) for pair in state.items() for name in pair)
    return list(state.items()) if is_text else None
