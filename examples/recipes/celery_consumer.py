"""Run it with CELERY_BROKER_URL set: celery -A celery_consumer worker"""

import celery
import httpx

import holdoff

app = celery.Celery()
policy = holdoff.load().policy("http")


@app.task(bind=True, max_retries=None)  # only the policy limits the retries
def fetch(self, url):
    try:
        return httpx.get(url).raise_for_status().text
    except Exception as error:
        decision = policy.decide(error, attempt=self.request.retries + 1)
        if decision.action == "retry":
            raise self.retry(countdown=decision.delay) from error
        raise
