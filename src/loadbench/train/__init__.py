"""The training core, device prefetch and the emulated accelerator."""
