"""Reads a `vta_config.json` as options of the target."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln.base.errors import TargetError
from tensorkiln.base.target_syntax import OptionValue, without_repeats
from tensorkiln.base.text import did_you_mean
from tensorkiln.runtime.devices.vta.hardware import DEFAULTS, HARDWARE_OPTIONS, INSTRUCTIONS

_WIDTHS = {"LOG_INP_WIDTH": 3, "LOG_WGT_WIDTH": 3, "LOG_ACC_WIDTH": 5}


def read_config(path: str) -> dict[str, OptionValue]:
    try:
        config = json.loads(Path(path).read_bytes(), object_pairs_hook=without_repeats)
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object.")
        return {name: HARDWARE_OPTIONS[name](name, x) for name, x in _options_in(config).items()}
    except OSError as error:
        raise TargetError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, TargetError) as error:
        raise TargetError(f"{path} is not a VTA configuration: {error}") from None


def _options_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a configuration to options, or raises `ValueError`.

    It leaves out what the file says of a board, such as `TARGET`.
    """
    keys = {name.upper().replace("-", "_"): name for name in DEFAULTS}
    known = [*keys, *_WIDTHS]
    for key in config:
        if key.upper().startswith(("LOG", "ACC8", "ALU", "WIDE")) and key not in known:
            raise ValueError(f"{key!r} is no parameter.{did_you_mean(key.upper(), known)}")
    if missing := [key for key in known if key not in config and keys.get(key) not in INSTRUCTIONS]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    for key, wanted in _WIDTHS.items():
        if config[key] != wanted:
            raise ValueError(
                f"{key} is {config[key]!r} and must be {wanted}: inputs and weights are int8, and "
                "accumulators int32."
            )
    return {name: config[key] for key, name in keys.items() if key in config}
