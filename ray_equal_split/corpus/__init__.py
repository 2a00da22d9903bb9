"""From files to a shuffled, mixed stream that can start in the middle. See docs/corpus.md.

The parts form a chain, and each imports only from those before it: `files`, `formats`, `index`,
`order`, `chunk`, `tokens`, the `corpus` that holds their results, `resume`, and `stage`, which
turns a corpus into a Ray Dataset. docs/design.md explains the words that they use.
"""
