"""Holds the options of a session and of a run, and knows which of them cannot be met."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tensorkiln.base.errors import UnsupportedError
from tensorkiln.onnxruntime import errors


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """Holds a session's options. Most of them steer ONNX Runtime's own workings, and do nothing."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _calls: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list, repr=False)
    """Each method that was called, with its arguments, so that a fall-back can repeat them."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._calls.append(("add_session_config_entry", (key, value)))

    def get_session_config_entry(self, key: str) -> str:
        return _entry(pairs_given(self, "add_session_config_entry"), key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._calls.append(("add_free_dimension_override_by_name", (name, size)))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._calls.append(("add_free_dimension_override_by_denotation", (denotation, size)))

    def add_initializer(self, name: str, value: object) -> None:
        self._calls.append(("add_initializer", (name, value)))

    def add_external_initializers(self, names: list[str], values: list[object]) -> None:
        self._calls.append(("add_external_initializers", (names, values)))

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[object], lengths: list[int]
    ) -> None:
        method = "add_external_initializers_from_files_in_memory"
        self._calls.append((method, (names, buffers, lengths)))

    def register_custom_ops_library(self, path: str) -> None:
        self._calls.append(("register_custom_ops_library", (path,)))

    def has_providers(self) -> bool:
        return False


@dataclass(slots=True, eq=False)
class RunOptions:
    """Holds a run's options. Only `terminate` does anything."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        raise errors.NotImplemented("Tensorkiln takes no LoRA adapters. Merge one into the model.")


_REFUSED_METHODS = {
    "add_initializer": "weights are compiled in from the model",
    "add_external_initializers": "weights are compiled in from the model",
    "add_external_initializers_from_files_in_memory": "weights are read from beside the model",
    "register_custom_ops_library": "such a library needs ONNX Runtime itself",
}


def pairs_given(options: SessionOptions, method: str) -> dict[str, Any]:
    """Returns the last value that a method of two arguments was given for each key."""
    return dict(arguments for called, arguments in options._calls if called == method)


def refuse_unmet(options: SessionOptions) -> None:
    """Raises `UnsupportedError` if an option would change a result or write a file."""
    reasons = {name: _REFUSED_METHODS.get(name) for name, _ in options._calls}
    if options.enable_profiling:
        reasons["enable_profiling"] = "use `tensorkiln profile` instead"
    writes_model = "there is no optimised ONNX model to write; use `tensorkiln compile` instead"
    if options.optimized_model_filepath:
        reasons["optimized_model_filepath"] = writes_model
    if pairs_given(options, "add_session_config_entry").get("ep.context_enable") == "1":
        reasons["ep.context_enable"] = writes_model
    for option, reason in reasons.items():
        if reason:
            raise UnsupportedError(f"the session option {option} is not supported: {reason}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"The options have no entry {key!r}.")
    return entries[key]
