"""The training benchmark, `python -m moekit.train_bench`. Its modules are not public."""
