from loadbench.data.protocol import SPLIT_NAMES as SPLIT_NAMES  # MOVED
from loadbench.data.protocol import Notify as Notify  # MOVED
from loadbench.data.protocol import Source as Source  # MOVED
