"""Whether an attempt is safe to repeat: its files and iterators, its HTTP request, and the items of its stream.

These know nothing of policies or of waiting. A driver asks them, and gives up if they say no.
"""
