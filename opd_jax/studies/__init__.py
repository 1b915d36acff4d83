"""Questions about runs: sweeps, the search for a rate, gradient variance and plans."""
