import torch

# The models are tiny, and threads that wait for a busy core make them many times slower.
torch.set_num_threads(1)

# A DataLoader that is dropped after an error waits this long for each of its workers.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5
