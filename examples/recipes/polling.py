"""Wait for a job that a server runs."""

import httpx

import holdoff

patiently = holdoff.Policy(holdoff.Classify(), holdoff.Deadline("10m"), holdoff.Backoff("1s", max="30s"), name="poll")


@holdoff.retry(patiently, read_result=lambda job: job["state"] == "running")
@holdoff.retry(holdoff.load().policy("http"))
def wait_for(url):
    return httpx.get(url).raise_for_status().json()
