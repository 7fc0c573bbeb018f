"""The tests. Their folders mirror the package's, and what they share is in ``tests.helpers``."""

import os

# This must be set before transformers is imported. Without it, bitsandbytes looks for a kernel on the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"
