"""Every private Ray name that we use, and each difference between Ray versions.

Importing this package touches none of them. `fit` says what happens when one has gone.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
