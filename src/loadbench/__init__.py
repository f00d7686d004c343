"""Find what limits PyTorch image training, and the cheapest change that fixes it.

The public Python interface is what this module and `loadbench.backend` export. Every other
module is internal.
"""

from loadbench.errors import LoadbenchError

__all__ = ["LoadbenchError", "__version__"]
__version__ = "0.1.0"
