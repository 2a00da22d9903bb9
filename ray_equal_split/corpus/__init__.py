"""From files to a shuffled, mixed stream that can start in the middle. See docs/corpus.md.

It is a chain, and each link imports only from those before it: `files`, `formats`, `index`,
`order`, `chunk`, `tokens`, the `corpus` that holds their results, `resume`, and Ray's `stage`.
"""
