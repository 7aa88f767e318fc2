def largest_burst(times, rate):
    """The most tokens that left in any stretch of time, beyond what that stretch earned."""
    times = sorted(times)
    return max(j - i + 1 - rate * (times[j] - times[i]) for j in range(len(times)) for i in range(j + 1))
