"""Equal, resumable splits and fast sequence packing for Ray Data."""

import lazy_loader

__version__ = "0.4.0"

# Each name loads on first use: the splitter never pays for Numba, nor the packer for Ray Train.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
