"""`RetryExecutor`: the class that users hold, its threads, and the board that holds its tasks."""
