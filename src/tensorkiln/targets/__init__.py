"""Each kind of target has a folder here, with its algorithms, instructions and emitter."""
