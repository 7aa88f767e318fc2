"""The built-in rule types: pure, frozen, and about one key."""
