"""A worked example of rollouts with tools."""
