"""Records when this process began to import Tensorkiln."""

import time

FIRST_IMPORT_NS = time.time_ns()
