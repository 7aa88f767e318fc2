"""`RetryExecutor`: one submitted call, the board that holds them all, the threads, and the class that users hold."""
