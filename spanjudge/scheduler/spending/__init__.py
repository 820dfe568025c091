"""What judges cost: hard caps, the pacing of sample rates, and the cache of replies."""
