"""All that follows from the sequences' lengths. It needs neither Arrow nor Ray."""
