"""Graph to graph: simplifying, folding scales into weights, and fusing."""
