"""Defines the flags for quantising, packing and placement, which several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorkiln.base.compile_options import CompileOptions
from tensorkiln.base.npz import read_npz

_NAMES = "A type (Conv), a type and an index (Conv:3), or a node's name."


def _from_flags(
    calibration: Annotated[
        Path | None, typer.Option(help="Quantise to int8, from the samples in this .npz file.")
    ] = None,
    float_layers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help='A layer to leave float; may be repeated, and "" names none. Default: the first '
            "convolution and the classifier.",
        ),
    ] = None,
    graph_pack: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="START STOP", help=f"For vta, pack between these nodes. {_NAMES}"),
    ] = None,
    device_annot: Annotated[
        bool, typer.Option("--device-annot", help="Give the device only integer operators.")
    ] = False,
    annot_start_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The first node that the device may run.")
    ] = None,
    annot_end_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The last node that the device may run.")
    ] = None,
) -> CompileOptions:
    return CompileOptions(
        None if calibration is None else read_npz(calibration),
        None if float_layers is None else [name for name in float_layers if name],
        None if graph_pack is None else [name or None for name in graph_pack],
        device_annot,
        annot_start_name,
        annot_end_name,
    )


def with_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `options` with those flags."""
    flags = inspect.signature(_from_flags).parameters
    own = [x for x in inspect.signature(command).parameters.values() if x.name != "options"]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = _from_flags(**{name: arguments.pop(name) for name in flags})
        command(**arguments, options=options)

    parameters = [*own, *flags.values()]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    return wrapper
