"""Equal, resumable splits and fast sequence packing for Ray Data."""
