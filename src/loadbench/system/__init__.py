"""Facts about the host, the container and the GPU. Reads them; never changes them."""
