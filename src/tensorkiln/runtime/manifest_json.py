"""Writes and reads a manifest as JSON. The classes in `manifest.py` are the schema."""

import json
import math
import re

import msgspec

from tensorkiln.base.dtypes import DTYPES
from tensorkiln.runtime.abi import DETAIL_WORDS
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.state_layout import StateLayout


def encode_manifest(manifest: Manifest) -> bytes:
    # msgspec's own JSON refuses lone surrogates, which text from a command line may hold.
    return json.dumps(msgspec.to_builtins(manifest), separators=(",", ":")).encode()


def decode_manifest(data: bytes) -> Manifest:
    """Reads a manifest, and raises `ValueError` unless it is well formed and consistent."""
    fields = json.loads(data)
    manifest = msgspec.convert(fields, Manifest)
    if unknown := fields.keys() - vars(manifest).keys():
        raise ValueError(f"the manifest has the unknown field {min(unknown)!r}")
    check_manifest(manifest)
    return manifest


def check_manifest(manifest: Manifest) -> None:
    """Raises `ValueError` if the manifest breaks something that the runtime relies on."""
    for spec in (*manifest.inputs, *manifest.outputs):
        if spec.dtype not in DTYPES:
            raise ValueError(f"{spec.name!r} has the unknown element type {spec.dtype!r}")
        stored, size = spec.default, DTYPES[spec.dtype].size
        if stored and len(stored.content) != math.prod(stored.shape) * size:
            raise ValueError(f"the default of {spec.name!r} does not fill its shape")
    if len({spec.name for spec in manifest.inputs}) != len(manifest.inputs):
        raise ValueError("two inputs share a name")

    slots = [spec.slot for spec in manifest.outputs if spec.slot is not None]
    if len(set(slots)) != len(slots) or any(slot >= manifest.slots for slot in slots):
        raise ValueError("the outputs do not each have a slot of their own")
    input_sizes = {size for spec in manifest.inputs for size in spec.shape}
    for spec in manifest.outputs:
        is_known = all(isinstance(size, int) or size in input_sizes for size in spec.shape)
        if spec.slot is None and not is_known:
            raise ValueError(f"the output {spec.name!r} has neither a slot nor a known shape")

    for result in manifest.results:
        counts = {"tensor": 1, "none": 0, "packed": 2, "list": result.tensors}
        counts["choice"] = max(result.tensors, 3)
        if counts.get(result.form) != result.tensors:
            raise ValueError(f"the output {result.name!r} has an unknown form")
    if manifest.results and sum(x.tensors for x in manifest.results) != len(manifest.outputs):
        raise ValueError("the results do not account for the outputs")

    ranks = {spec.name: len(spec.shape) for spec in manifest.inputs}
    outputs = {spec.name for spec in manifest.results or manifest.outputs}
    slotted = {spec.name: len(spec.shape) for spec in manifest.outputs if spec.slot is not None}
    for state in manifest.state:
        if ranks.get(state.input) != len(state.start) or state.output not in outputs:
            raise ValueError(f"the state {state.input!r} does not fit the inputs and outputs")
        if state.layout is not None:
            StateLayout.parse(state.layout, len(state.start))
            if slotted.get(state.output) != len(state.start) or manifest.has_device:
                raise ValueError(f"the state {state.input!r} cannot grow in place")

    if any(slot >= manifest.slots or slot in slots for slot in manifest.device_slots):
        raise ValueError("a slot of the device does not exist, or holds an output")
    for spec in manifest.outputs:
        needs_one = manifest.drives_device and spec.slot is not None
        if needs_one != (spec.device_slot in manifest.device_slots):
            raise ValueError(f"the output {spec.name!r} has the wrong slot on the device")
    if any(len(entry.threads) != 2 for each in manifest.programs for entry in each.entries):
        raise ValueError("a block of threads does not have two sizes")

    for library in manifest.libraries:
        if not re.fullmatch(r"\w[\w.+-]*", library.soname):
            raise ValueError(f"{library.soname!r} is not the file name of a library")

    for failure in manifest.failures:
        if any(isinstance(piece, int) and piece >= DETAIL_WORDS for piece in failure.message):
            raise ValueError("a failure quotes a detail that does not exist")
