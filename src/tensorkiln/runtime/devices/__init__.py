"""Runs the part of a package that is for a device."""
