"""Provides llvmlite's bindings, made safe to fork. Import them from here."""

import llvmlite.binding as llvm

from tensorkiln.base.forking import hold_across_fork

__all__ = ["llvm"]

# Every call into LLVM holds this lock. llvmlite gives it no public name.
hold_across_fork(llvm.ffi.lib._lock._lock)
