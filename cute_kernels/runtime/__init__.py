"""The host side: GPU facts, compilation, the disk cache and dispatch. It knows no kernel."""
