"""The algorithm alone: the step, its examples and rewards, the gradient and the optimizer."""
