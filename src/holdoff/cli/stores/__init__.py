"""The stores that `status` and the commands beside it work on."""
