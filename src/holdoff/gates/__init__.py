"""Gates: the shared, mutable parts of a policy, which see all keys."""
