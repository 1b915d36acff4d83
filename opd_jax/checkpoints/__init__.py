"""Run directories, Orbax checkpoints, and resolving and exporting a MODEL."""
