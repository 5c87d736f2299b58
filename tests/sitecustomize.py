"""Python runs this at the start of each process of the tests. It saves over a third of the time of a short run."""

import atexit
import gc
import os

gc.set_threshold(200_000)  # importing torch makes a million objects that are never garbage
atexit.register(gc.freeze)  # nor need they be searched on the way out
os.fsync = lambda file: None  # no test cuts the power
