"""The graph IR, how it is built, matched, printed and checked."""
