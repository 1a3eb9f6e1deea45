import os

# Tests run in several processes, where OpenBLAS's idle threads only spin. NumPy reads this once.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
