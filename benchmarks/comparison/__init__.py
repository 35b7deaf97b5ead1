"""The parts of grid.py. Only `live`, `workload`, `timing`, `engines` and `plot` need installed packages."""
