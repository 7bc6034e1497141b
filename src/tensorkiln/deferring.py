"""Gives the kind of model that a recipe needs: one build, or one that can compile others later."""

from functools import partial

from tensorkiln.assumptions import AssumingModel, Assumptions
from tensorkiln.base.compile_options import NO_OPTIONS, CompileOptions
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.input_facts import InputAllowances, InputFacts, NeedsSpecialisingError
from tensorkiln.recipe import Recipe
from tensorkiln.runtime.model import Model


def compile_or_defer(recipe: Recipe, options: CompileOptions = NO_OPTIONS) -> Model:
    try:
        usual = recipe.model_for(InputFacts(), options)
    except NeedsSpecialisingError as error:
        return deferred(recipe, error, options)
    # Calibration data need not last, and fits only the inputs that it was given for.
    if options or not (assumptions := Assumptions.of(recipe)):
        return usual
    return AssumingModel(usual, assumptions, partial(_allowing, recipe.kept()))


def deferred(
    recipe: Recipe, reason: NeedsSpecialisingError, options: CompileOptions = NO_OPTIONS
) -> Model:
    """Returns a model that compiles at its first run."""
    from tensorkiln.specialising import SpecialisingModel

    if options:
        raise UnsupportedError(
            f"The model cannot be quantised or placed until this is fixed: {reason}."
        ) from None
    return SpecialisingModel(recipe, str(reason))


def _allowing(recipe: Recipe, allowances: InputAllowances) -> Model:
    try:
        return recipe.model_for(InputFacts(allowances=allowances))
    except NeedsSpecialisingError as error:
        return deferred(recipe, error)
