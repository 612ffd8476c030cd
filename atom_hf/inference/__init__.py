"""Running a model: the choice of decoder, constraints, and loading without torch."""
