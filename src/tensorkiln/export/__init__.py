"""Runs a package outside this process: as a C library, or under an emulator."""
