"""The one lock under which a caller's Flax NNX modules are read and written back.

NNX empties a module for a moment as it updates it, and jobs and offloaded functions may share one.
"""

import threading

module_lock = threading.RLock()
