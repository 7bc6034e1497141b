"""Holds a folder for each kind of target, with its algorithms, instructions and emitter."""
