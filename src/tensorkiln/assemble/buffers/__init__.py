"""Decides which values share a buffer, so that moving them needs no copy."""
