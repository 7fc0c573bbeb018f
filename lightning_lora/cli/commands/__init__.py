"""One module for each command of ``lightning-lora``."""
