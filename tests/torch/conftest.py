import torch

# The models are tiny, and threads that wait for a busy core make them many times slower.
torch.set_num_threads(1)
