"""Spares the collector from walking the frameworks' millions of objects again and again.

Python runs this at the start of each process that has this folder on its path.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
