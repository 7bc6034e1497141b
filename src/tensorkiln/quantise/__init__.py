"""Turns a float model's layers into int8 ones, with scales that are powers of two.

An exponent `e` says that a code stands for `code * 2**-e`. Going from one to another is a shift.
"""
