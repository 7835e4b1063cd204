"""Speed, memory and accuracy measurements, shared by the command line and the benchmarks."""
