"""Who gets which rows. All of it is pure: no Ray, no threads, no clock."""
