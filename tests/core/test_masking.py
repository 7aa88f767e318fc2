"""What is taken out of a text, and what is left. tests/test_secrets.py follows real clients' errors to each outlet."""

import tracemalloc

import httpx
import pytest

from holdoff.core.masking import MAX_MESSAGE, described, for_log, masked

MASKED = [
    ("with url: /bot1:hunter2/send?alt=json (Caused by X)", "with url: /*** (Caused by X)"),
    ("for url 'https://h/hooks/hunter2'\nMore", "for url 'https://h/***'\nMore"),
    ("for url: http://h:8080/users/me@example.org", "for url: http://h:8080/***"),
    ("cannot open wss://[::1]:80/@scope/hunter2.", "cannot open wss://[::1]:80/***."),
    ("url=URL('http://h/?a[]=hun'ter)2&b=&c=1'), x", "url=URL('http://h/***'), x"),
    ("Invalid URL 'h/hunter2': No scheme supplied", "Invalid URL 'h/***': No scheme supplied"),
    ("No adapters were found for 'h:80/hunter2'", "No adapters were found for 'h:80/***'"),
    ("URL can't contain control characters. '/hunter2\\n'", "URL can't contain control characters. '/***'"),
    ('Get \\"http://h?a=1\\u0026key=hunter2\\": EOF', 'Get \\"http://h?***\\": EOF'),
    ("https://h#access_token=hunter2", "https://h#***"),
    ("https://h/x?password='hun ter2' failed", "https://h/*** failed"),
    ("GET /x?a[]=hun'ter)2&b=&c=1", "GET /x?a[]=***&b=&c=***"),
    ("'/x?q=a b&key=hunter2' (found ' ')", "'/x?q=*** b&key=***' (found ' ')"),
    ('{"url":"/x?key=hunter2","error":"quota"}', '{"url":"/x?key=***","error":"quota"}'),
    ("<Url>/x?a=1&amp;sig=hunter2</Url>", "<Url>/x?a=***&amp;sig=***</Url>"),
    ("/x?next=https://u:hunter2@h/?k=hunter2", "/x?next=***"),
    (
        "Command '['a', \"' died with\", 'hunter2']' timed out after 1 seconds",
        "Command '***' timed out after 1 seconds",
    ),
    ("Command 'a\nhunter2' returned non-zero exit status 1.", "Command '***' returned non-zero exit status 1."),
    ("Command 'a --pass hunt...", "Command '***..."),
    ("Error code: 400 - {'input': 'hunter2'}", "Error code: 400 - ***"),
    ("(422)\nHTTP response headers: {}\nHTTP response body: hunter2", "(422)\nHTTP response headers: ***"),
    ("Endpoint=sb://h/;AccountKey=hunter2;a=b then", "Endpoint=sb://h/;AccountKey=*** then"),
    ("Client(client_secret='hun ter2', region='eu')", "Client(client_secret=***, region='eu')"),
    ('{"password": "hunter2", "access_token":"hunter2"}', '{"password": ***, "access_token":***}'),
    ("sent Authorization: Bearer hunter2\nHost: h", "sent Authorization: ***\nHost: h"),
    ("postgresql+asyncpg://app:hunter2@db:5432/shop", "postgresql+asyncpg://app:***@db:5432/shop"),
    ("redis://:hunter2@[::1]:6379", "redis://:***@[::1]:6379"),
    ("postgres://me@corp:hun/t#e?r=2@db/shop", "postgres://me@corp:***@db/shop"),
    ("mysql://app:hun@t/er2@db/shop", "mysql://app:***@db/shop"),
    ("mysql://app:@hunter2@db", "mysql://app:***@db"),
    ("mysql://app:1234@db", "mysql://app:***@db"),
    ("amqp://a:hunter2@one;amqp://b:hunter2@two", "amqp://a:***@one;amqp://b:***@two"),
    ("https://u:hunter2@h/x?to=a@b.org", "https://u:***@h/***"),
    ("https://hunter2@h/repo.git and https://hunter2:@h", "https://***@h/*** and https://***@h"),
    ("cannot reach postgres://app:hunt", "cannot reach postgres://app:***"),
    ("no adapter for 'me:hunter2@proxy:3128'", "no adapter for 'me:***@proxy:3128'"),
    ("app:hunter2@tcp(db:3306)/shop", "app:***@tcp(db:3306)/shop"),
    ("host=db password=hun&ter2 user=app", "host=db password=*** user=app"),
    ("host=db password = 'hun \\' ter2' user=app", "host=db password = *** user=app"),
    ("Server=db;PWD={hun;ter 2};UID=app", "Server=db;PWD=***;UID=app"),
    ("jdbc:x://db?password=hunter2&ssl=true", "jdbc:x://db?password=***&ssl=***"),
    ("('Host': 'h', 'Authorization': 'Bearer hunter2')", "('Host': 'h', 'Authorization': ***)"),
    ('{"X-Api-Key":"hunter2","Cookie": "a=hunter2"}', '{"X-Api-Key":***,"Cookie": ***}'),
    (r"Illegal header value b'Bearer hunter2\n'", "Illegal header value ***"),
    (r"return character(s) in header value: ' hunter2'", "return character(s) in header value: ***"),
]
KEPT = [
    "",
    "Is the server running? Try again.",
    "HTTPConnectionPool(host='127.0.0.1', port=80): Read timed out. (read timeout=5)",
    "[Errno 2] No such file or directory: '/etc/app/key.pem'",
    "cannot reach postgresql://db:5432/shop",
    "Command 'frob' not found",
    "duplicate key: name",
    "cannot reach http://h:8080",
    "(cannot reach http://h:8080).",
    "cannot reach https://h/",
    'cannot pull "registry:5000/app:1.2@sha256:0123abcd"',
    "user:me@example.org may not do that",
    'password authentication failed for user "app"',
    "{'error': 'bad token'}",
]


@pytest.mark.parametrize(("text", "shown"), MASKED)
def test_secrets_are_masked(text, shown):
    assert masked(text) == shown


@pytest.mark.parametrize("text", KEPT)
def test_other_text_is_kept(text):
    assert masked(text) == text


@pytest.mark.parametrize("shown", [shown for _, shown in MASKED])
def test_masking_again_changes_nothing_even_after_a_cut_or_escapes(shown):
    texts = [shown, for_log(shown), f"x:y ({shown}), caused by z"]
    texts += [shown[:cut] + "..." for cut in range(len(shown)) if shown[cut] == "*"]
    assert [masked(text) for text in texts] == texts


@pytest.mark.parametrize("start", ["password=", "password='", "'cookie': '", "https://h/", "x://app:", "Command '"])
def test_a_huge_secret_is_masked_in_little_memory(start):
    text = start + "x" * 50 * MAX_MESSAGE
    masked(text[:100])  # compiles the expressions
    tracemalloc.start()
    try:
        shown, peak = masked(text), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "xx" not in shown
    assert peak < 10 * MAX_MESSAGE


def test_a_text_is_cut_after_it_is_masked_and_escaped():
    assert for_log("x://app:hunter2hunter2@db/" + "\n" * 50, 24) == r"x://app:***@db/\n\n\n..."


def test_an_error_is_described_by_its_class_and_text():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    assert [described(error) for error in (OSError("/x?k=v"), OSError(), Mute())] == [
        "OSError: /x?k=***",
        "OSError",
        "Mute",
    ]


def test_an_error_that_carries_a_response_is_described_by_its_status():
    response = httpx.Response(400, text="no such word: hunter2")
    error = httpx.HTTPStatusError(response.text, request=httpx.Request("GET", "/"), response=response)
    assert described(error) == "HTTPStatusError: 400"


def test_sqlalchemys_parameters_are_masked():
    text = "database is locked\n[SQL: INSERT INTO t VALUES (:a)]\n[parameters: ('hunter2',)]\n(Background)"
    assert masked(text) == masked(masked(text)) == text.partition("('")[0] + "***]"
