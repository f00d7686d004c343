"""The training core and the emulated accelerator."""
