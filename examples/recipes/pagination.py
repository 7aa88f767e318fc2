"""Read every item of a list that comes in pages."""

import httpx

import holdoff


@holdoff.retry(holdoff.load().policy("http"))
def get_page(url):
    return httpx.get(url).raise_for_status().json()


def all_items(url):
    while url:
        page = get_page(url)
        yield from page["items"]
        url = page.get("next")
