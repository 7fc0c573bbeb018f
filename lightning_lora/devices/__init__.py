"""What an accelerator can do, and how tensors reach it without making the host wait.

The host queues an accelerator's work and runs ahead of it. It *waits* whenever it reads a value from the accelerator,
or copies to it from memory that is not pinned. The accelerator then stands idle until the host has queued more work.
"""
