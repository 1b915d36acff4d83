"""From a config to a finished run: checks, set-up, the loop, logs, and evaluation as it goes."""
