"""Rollouts of many turns, in which the student calls the tools of an environment."""
