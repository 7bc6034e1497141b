"""This is what runs a package for VTA: its instruction set, a driver and a simulator."""
