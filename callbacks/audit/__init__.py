"""The callback that audits the training rows, and what it needs to read and measure them."""
