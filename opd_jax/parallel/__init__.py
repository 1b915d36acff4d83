"""Meshes, hosts and signals, and what is tuned to a device."""
