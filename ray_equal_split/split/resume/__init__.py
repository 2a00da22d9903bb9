"""All of resuming: the stored state, its checks, and the two ways to go on from it."""
