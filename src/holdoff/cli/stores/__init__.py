"""The stores that `status`, `history`, `revive` and `abort` work on."""
