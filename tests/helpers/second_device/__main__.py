"""Runs ``lightning-lora`` on the second device, and lists the lines at which the host waited."""

import sys
from collections import Counter

from tests.helpers import runs
from tests.helpers.second_device import install

backend = install()
runs.command(*sys.argv[1:])
for place, count in Counter(backend.waits).most_common(25):
    print(f"{count:>7,}  {place}")
