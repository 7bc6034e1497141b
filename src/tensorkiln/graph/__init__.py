"""Defines the graph IR, and builds, matches, prints and checks it."""
