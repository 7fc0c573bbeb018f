"""``python -m lightning_lora``, the same as ``lightning-lora``."""

from lightning_lora.cli import main

if __name__ == "__main__":
    main()
