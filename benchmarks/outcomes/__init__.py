"""What becomes of calls and of their server in a fault, under each library's defaults, in virtual time."""
