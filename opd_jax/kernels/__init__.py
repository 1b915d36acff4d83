"""Attention, paged attention, grouped products and the delta rule: each a plain form, and its devices' forms."""
