"""Provides the parts that the algorithms of every kind of target are written with."""
