"""The demo's generated support tickets."""
