import gc
import os

# Tests run in several processes, where OpenBLAS's idle threads only spin. NumPy reads this once.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes millions of objects that JAX's caches keep, and each collection visits them again.
gc.set_threshold(50_000)
