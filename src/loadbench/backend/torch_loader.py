from loadbench_backends.torch_loader import LoaderStream as LoaderStream  # MOVED
