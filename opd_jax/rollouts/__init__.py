"""The student writes: the scheduler, the decode loop and its cache."""
