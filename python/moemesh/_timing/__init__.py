"""How `moemesh compare` and the benchmarks measure speed."""
