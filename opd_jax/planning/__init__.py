"""Meshes, shapes, memory and time, for `opd plan` and `opd train` alike."""
