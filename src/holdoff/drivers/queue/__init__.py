"""`RetryQueue`: its entries, its workers, and the class that users hold."""
