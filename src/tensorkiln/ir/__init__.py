"""Defines symbolic integers, scalar and tensor expressions, the loop IR, and their evaluator."""
