"""The step, its state, the update, and the loop around them."""
