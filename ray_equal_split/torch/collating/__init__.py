"""The parts of `PackedCollator`.

`layout` says where each token goes, `scoring` which tokens have labels, and `attention` what the
model is told so that it keeps the sequences apart. `choice` suggests the options for a model.
"""
