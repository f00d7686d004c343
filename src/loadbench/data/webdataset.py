from loadbench.data.protocol import Fields as Fields  # MOVED
