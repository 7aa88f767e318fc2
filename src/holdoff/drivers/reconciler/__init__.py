"""`Reconciler`, the ports through which it reaches a backend, and its loop."""
