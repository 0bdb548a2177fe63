"""What the benchmarks share: running the application, the tasks, and the textbook baseline."""
