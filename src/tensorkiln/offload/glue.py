"""Wraps a back end's code in a function that the host program calls as it does any kernel."""

from __future__ import annotations

from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.writer import Module, Register, Writer, literal
from tensorkiln.offload.interface import Code, Region

_CONTEXT, _SITE, _NULL = (
    Register("ptr", "%context"),
    Register("ptr", "%site"),
    Register("ptr", "null"),
)
_WORKSPACE, _STREAM = Register("ptr", "%workspace"), Register("ptr", "%stream")
_WORKSPACE_ALIGNMENT = 256


def workspace_bytes(code: Code) -> int:
    """Returns the bytes that the host program reserves, with room to align the workspace."""
    return code.workspace_bytes and code.workspace_bytes + _WORKSPACE_ALIGNMENT


def failures_of(library: str, code: Code) -> list[list[str | int]]:
    """Returns the message of each check that the kernel can fail."""
    known: list[list[str | int]] = [[f"{library} failed: {text}"] for text in code.errors.values()]
    return [[f"{library} failed with status ", 0], *known]


def kernel_ir(region: Region, code: Code, target: Target) -> str:
    """Returns the LLVM IR of the kernel that calls a back end's code for a region.

    In place of a workspace, the kernel is given its call site's entry: see `sites.ll`. On a device,
    the device's workspace and the stream follow the operands.
    """
    module = Module(target.cpu)
    w, count = Writer(module), len(region.inputs + region.outputs)
    buffers = [Register("ptr", f"%buffer{number}") for number in range(count)]
    parameters, entries = [_CONTEXT, _SITE, *buffers], buffers
    if target.has_device:
        parameters += [_WORKSPACE, _STREAM]
        entries = [*buffers, _rounded_up(w, _WORKSPACE), _STREAM]
    tensors = w.stack(f"[{len(entries)} x ptr]", 8)
    for number, buffer in enumerate(entries):
        w.do(f"store {buffer}, {w.offset(tensors, 'ptr', literal('i64', number))}")
    signatures = (
        (code.prepare, "i64 @{}(ptr, ptr, ptr, i64)"),
        (code.run, "i64 @{}(ptr, ptr, i64)"),
        (code.release, "void @{}(ptr)"),
    )
    for name, signature in signatures:
        if name and f"@{name}(" not in code.llvm_ir:
            module.declarations[name] = f"declare {signature.format(name)}"
    functions = [Register("ptr", f"@{name}") if name else _NULL for name, _ in signatures]
    description = Register("ptr", "@tk.description")
    status = w.call("i64", "tk_offload", _CONTEXT, _SITE, *functions, description, tensors)

    w.fork(w.compare("icmp eq", status, literal("i64", 0)), "done", "failed")
    w.start("failed")
    check = literal("i64", 1)
    for number, known in enumerate(code.errors, 2):
        is_known = w.compare("icmp eq", status, literal("i64", known))
        check = w.select(is_known, literal("i64", number), check)
    w.call("void", "tk_fail", _CONTEXT, check, status, *[literal("i64", 0)] * 3)
    w.jump("done")
    w.start("done")
    w.do("ret void")
    w.define(f"void @{region.symbol}({', '.join(map(str, parameters))})")

    data = code.description + b"\0"
    text = "".join(f"\\{byte:02x}" for byte in data)
    stored = f'{description.name} = private constant [{len(data)} x i8] c"{text}", align 8'
    module.definitions[:0] = [code.llvm_ir, stored]
    return module.text()


def _rounded_up(w: Writer, address: Register) -> Register:
    number = w.convert("ptrtoint", address, "i64")
    beyond = w.binary("add", number, literal("i64", _WORKSPACE_ALIGNMENT - 1))
    return w.convert(
        "inttoptr", w.binary("and", beyond, literal("i64", -_WORKSPACE_ALIGNMENT)), "ptr"
    )
