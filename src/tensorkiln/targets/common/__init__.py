"""The algorithms of every kind of target are written with these parts."""
