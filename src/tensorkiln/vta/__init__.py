"""The VTA accelerator: its instructions, the way to them from the loop IR, and a simulator."""
