"""Writes a manifest as the C tables that `c/library.c` reads."""

import itertools
from collections.abc import Iterable, Sequence

from tensorkiln.base.cpu_features import FEATURE_PLACES
from tensorkiln.base.dtypes import DTYPES
from tensorkiln.base.errors import PackageError
from tensorkiln.base.target_syntax import MAX_CORES
from tensorkiln.runtime import abi
from tensorkiln.runtime.manifest import Failure, Manifest, TensorSpec

INTERFACE_FILE = "interface.h"

_MOST_BYTES = 1 << 47
"""The address space of a process, and the largest size that generated code allows for."""


def describe(manifest: Manifest, name: str) -> str:
    """Returns the C source that describes a manifest.

    Each table has a spare last entry, as C has no empty arrays.
    """
    inputs, outputs = manifest.inputs, manifest.outputs
    first_inputs: dict[int | str, int] = {}
    for number, spec in enumerate(inputs):
        for size in spec.shape:
            if isinstance(size, str):
                first_inputs.setdefault(size, number)
    sizes = {size: number for number, size in enumerate(first_inputs)}
    size_of_word = [
        number
        for spec in (*inputs, *outputs)
        for number in (-1, *(sizes.get(size, -1) for size in spec.shape))
    ]
    spare_slots = itertools.count(manifest.slots)
    slots = [next(spare_slots) if spec.slot is None else spec.slot for spec in outputs]

    numbers = {
        **{f"CONTEXT_{word.name}": word.value for word in abi.Context},
        "ALIGNMENT": abi.ALIGNMENT,
        "MOST_BYTES": _MOST_BYTES,
        "MOST_THREADS": MAX_CORES,
        "THREADS": manifest.threads or 0,
        "INPUT_COUNT": len(inputs),
        "OUTPUT_COUNT": len(outputs),
        "SIZE_COUNT": len(sizes),
        "FAILURE_COUNT": len(manifest.failures),
        "CODE_SLOT_COUNT": manifest.slots,
        "SLOT_COUNT": next(spare_slots),
        "FRAME_WORDS": len(size_of_word),
        "END": -1,
    }
    tables: dict[str, Sequence[object]] = {
        "tkm_info INPUTS": [*map(_info, inputs), "{0}"],
        "tkm_info OUTPUTS": [*map(_info, outputs), "{0}"],
        "int SIZE_OF_WORD": [*size_of_word, -1],
        "int FIRST_INPUT_OF_SIZE": [*first_inputs.values(), -1],
        "int SLOT_OF_OUTPUT": [*slots, -1],
        "struct piece *const FAILURES": [*map(_pieces, manifest.failures), "NULL"],
        "struct feature FEATURES": [*_features(manifest), "{0}"],
    }
    lines = [
        f'#include "{INTERFACE_FILE}"',
        f"#define PUBLIC(suffix) {name}_##suffix",
        *(f"#define {constant} {value}" for constant, value in numbers.items()),
        *(f"static const {table}[] = {_braced(entries)};" for table, entries in tables.items()),
    ]
    return "\n".join(lines) + "\n"


def string_literal(text: str) -> str:
    """Quotes any text as a C string. A NUL would end it, so that is spelled out."""
    encoded = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    # Octal escapes have a fixed length, and a question mark could start a trigraph.
    is_plain = set(range(32, 127)).difference(b'"\\?').__contains__
    return '"' + "".join(chr(x) if is_plain(x) else f"\\{x:03o}" for x in encoded) + '"'


def _braced(entries: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, entries)) + "}"


def _info(spec: TensorSpec) -> str:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    names = [
        string_literal(size) if isinstance(size, str) else "NULL"
        for size in spec.as_declared().shape
    ]
    return _braced(
        [
            string_literal(spec.name),
            string_literal(spec.dtype),
            DTYPES[spec.dtype].size,
            len(spec.shape),
            f"(const int64_t[]){_braced([*shape, 0])}",
            f"(const char *const[]){_braced([*names, 'NULL'])}",
        ]
    )


def _pieces(failure: Failure) -> str:
    pieces = [
        _braced((string_literal(piece), 0) if isinstance(piece, str) else ("NULL", piece))
        for piece in failure.message
    ]
    return f"(const struct piece[]){_braced([*pieces, '{NULL, END}'])}"


def _features(manifest: Manifest) -> Sequence[str]:
    places = FEATURE_PLACES[manifest.architecture]
    if unknown := sorted(set(manifest.cpu_features) - places.keys()):
        raise PackageError(
            f"The package needs the CPU feature {unknown[0]!r}, which this release of Tensorkiln "
            "cannot check for. Upgrade Tensorkiln, or compile the model again."
        )
    return [_braced((string_literal(x), _braced(places[x]))) for x in manifest.cpu_features]
