"""Generates code for CPUs, by writing LLVM IR as text and compiling it through llvmlite."""
