"""All that is specific to an operating system or to its C allocator.

Off Linux, memory is measured by psutil, files are read by seeking, and the controls do nothing.
Those fallbacks have been tested only on Linux, with its own calls removed.
"""

from snugfit.system.cpu import *
from snugfit.system.files import *
from snugfit.system.memory import *
