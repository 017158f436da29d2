"""What the agents share, so that each algorithm's own file holds only the algorithm."""
