"""Measurements that are too slow or too noisy for the tests. Run them from the checkout's root."""

import os

# With these set, numpy may run a kernel of half the speed, which would flatter every ratio. It reads them on import.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
