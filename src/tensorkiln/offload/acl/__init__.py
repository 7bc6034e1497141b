"""Offloads layers to Arm Compute Library, through a C++ shim: docs/acl.md."""
