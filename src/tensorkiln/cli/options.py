"""Defines and reads the flags that commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.target_syntax import MAX_CORES
from tensorkiln.cli.reports import Report
from tensorkiln.cli.shapes import Shapes, parse_shapes
from tensorkiln.cli.terminal import say_json
from tensorkiln.tuning.cluster_address import Cluster

_CODE_FORMS = ("graph", "loops", "source", "ll", "asm")
FAILED_CHECK = 1

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX model or a .tkm package: a path or hf://OWNER/REPO/FILE."
    ),
]
TargetOption = Annotated[
    str | None,
    typer.Option(help='What to compile for, as in "llvm -mcpu=haswell". Default: this CPU.'),
]
ShapesOption = Annotated[
    str | None, typer.Option(help='Sizes for open dimensions, as in "image:[1,3,224,224] k:[1]".')
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_CORES, help="Threads per call. Default: every usable core."),
]
InputsOption = Annotated[
    Path | None,
    typer.Option("--inputs", "-i", help="An .npz file of inputs by name. Default: seeded ones."),
]
DumpOption = Annotated[
    str | None, typer.Option(help=f"Forms of the code to show, from {','.join(_CODE_FORMS)}.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Report as JSON.")]

OnnxArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX model: a path or hf://OWNER/REPO/FILE.")
]
DatabaseOption = Annotated[
    Path | None, typer.Option(help="A folder of tuning records to apply, as `tune` writes it.")
]


ClusterOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers will measure.")
]
DeviceKeyOption = Annotated[
    str | None, typer.Option(metavar="KEY", help="The resource that those workers advertise.")
]
CaFileOption = Annotated[Path | None, typer.Option(help="The authority that the cluster trusts.")]
CertOption = Annotated[Path | None, typer.Option(help="Our certificate for the cluster.")]
KeyOption = Annotated[Path | None, typer.Option(help="The private key of that certificate.")]
InsecureOption = Annotated[
    bool, typer.Option("--insecure", help="Allow a cluster off loopback without TLS.")
]


def cluster_of(
    address: str | None,
    device_key: str | None,
    tls_ca_file: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    insecure: bool,
) -> Cluster | None:
    if address is not None and device_key is not None:
        return Cluster(address, device_key, tls_ca_file, tls_cert, tls_key, insecure)
    if address is not None or device_key is not None:
        raise TensorkilnError("--cluster and --device-key go together.")
    if tls_ca_file or tls_cert or tls_key or insecure:
        raise TensorkilnError("--insecure and the TLS files have no effect without --cluster.")
    return None


def publish(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    if as_json:
        say_json(report)
    else:
        show(report)


def shapes_of(text: str | None) -> Shapes:
    return {} if text is None else parse_shapes(text)


def code_forms(text: str | None) -> list[str]:
    forms = [] if text is None else [form.strip() for form in text.split(",")]
    for form in forms:
        if form not in _CODE_FORMS:
            raise TensorkilnError(f"--dump-code takes {', '.join(_CODE_FORMS)}, not {form!r}.")
    return list(dict.fromkeys(forms))


def check_destination(destination: Path, *sources: Path | None) -> None:
    """Refuses a path that cannot be written or is an input, before any work or input is lost."""
    if destination.is_dir():
        problem = "it is a folder"
    elif not destination.parent.is_dir():
        problem = f"there is no folder {destination.parent}"
    elif os.path.realpath(destination) in [os.path.realpath(path) for path in sources if path]:
        problem = "this command reads it"
    else:
        return
    raise TensorkilnError(f"Cannot write {destination}: {problem}.")
