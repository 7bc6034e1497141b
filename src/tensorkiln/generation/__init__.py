"""Generates text with a decoder. `generator.py` is the public face, and `decoder.py` has the loop.

Only `compiling.py` imports the compiler, so that a package starts without it.
"""
