"""What ``scripts/test-gpu`` runs: the tests marked ``gpu`` and the benchmarks, within a budget of time."""
