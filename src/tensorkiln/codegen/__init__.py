"""Turns the loop IR into machine code, and plans the memory that it runs in."""
