"""Divergences, advantages and losses, as plain functions of arrays."""
