"""Tasks, search, measurement, validation and the graph tuner."""
