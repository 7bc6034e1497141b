"""Runs a package for VTA, with its instruction set, a driver and a simulator."""
