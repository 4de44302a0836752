"""Low-latency decoding: runners for the backbone, speculative trajectories, and the paths drawn from them."""
