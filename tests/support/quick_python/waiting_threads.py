"""For fork servers to import before torch. OpenMP's idle threads would spin on the cores that other tests need.

Jobs whose threads must race are launched for real, and keep the default.
"""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")
