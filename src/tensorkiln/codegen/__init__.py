"""From the loop IR to machine code, and the plan of the memory that it runs in."""
