"""Sequence packing: many short sequences become few full rows.

`planning` decides from lengths alone, and `arrow` moves the tokens. Neither imports Ray, which
`pack` and `estimate` bring in when they are first used. Numba comes with the first kernel.
"""
