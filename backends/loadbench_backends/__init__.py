"""The backends that ship with loadbench. The core finds them only through entry points.

They use only the names that `loadbench.backend` exports, as anyone else's backend does.
"""
