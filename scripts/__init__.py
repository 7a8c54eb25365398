"""Tools for those who work on emu. Run them from the checkout's root."""
