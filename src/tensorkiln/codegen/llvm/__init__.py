"""The back end for CPUs: LLVM IR as text, compiled through llvmlite."""
