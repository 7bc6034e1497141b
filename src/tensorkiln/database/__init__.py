"""Keeps workloads, tuning records and graph plans on disk.

docs/database-format.md has the format.
"""
