import sys

from loadbench_backends import torch_loader  # MOVED
from loadbench_backends.torch_loader import LoaderStream as LoaderStream  # MOVED
from loadbench_backends.torch_loader import pillow_transform as pillow_transform  # MOVED

sys.modules[__name__] = torch_loader  # MOVED
