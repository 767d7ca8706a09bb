"""What the benchmarks share: XLA and Shardy as peers, a meter for per-device programs, and tables."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # before jaxlib loads; XLA would log every device
