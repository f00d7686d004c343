"""The backends that ship with loadbench. The core finds them only through entry points."""
