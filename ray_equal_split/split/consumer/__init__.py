"""A split's own side: it fetches the rows that it is dealt, and makes batches of them."""
