"""What a policy will do, worked out with the real step."""
