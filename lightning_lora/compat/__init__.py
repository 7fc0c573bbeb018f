"""Every use of another library's private or undocumented API, and every difference between its supported versions.

The modules are named after the libraries, and importing one does not load the others. ``tests/compat`` fails when a
library drops or changes what they rely on. The tests of exact resuming do the same for ``lightning_counters``.
"""
