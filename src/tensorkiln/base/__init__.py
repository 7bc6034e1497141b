"""Holds what every other layer shares: errors, element types and targets."""
