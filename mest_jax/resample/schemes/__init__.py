"""The ways of drawing replicates. Each names its own solvers."""
