import pytest

from nbdist.coordinator.net.cookies import LoginFilter

SECRET = b'"2|1:0|10:1767|23:username-localhost-8888|8:e30=|9f3a"'
COOKIES = b"Cookie: username-localhost-8888=%b; theme=dark; jupyterhub-user-ada=%b; _xsrf=2|a\r\n"
GET = b"GET /a?username-b=c HTTP/1.1\r\nHost: localhost:6006\r\n%b\r\n"
LOGGED_IN = GET % (COOKIES % (SECRET, SECRET))
WITHOUT_LOGIN = GET % (COOKIES % (b"x" * len(SECRET), b"x" * len(SECRET)))
POST = b"POST / HTTP/1.1\r\n%b\r\n\r\n"
UPGRADE = GET % b"Upgrade: websocket\r\n"


def passed(data, size):
    logins = LoginFilter()
    reads = [data[start : start + size] for start in range(0, len(data), size)]
    results = list(map(logins.filter, reads))
    assert list(map(len, results)) == list(map(len, reads))
    return b"".join(results)


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "earlier",
    [
        b"",
        GET % b"",
        UPGRADE,  # which the server may have declined
        b"ANY /%b HTTP/1.1\r\nCookie: a=%b\r\n\r\n" % (b"a" * 5000, b'"' * 5001),
        POST % (b"content-length: %d" % len(LOGGED_IN)) + LOGGED_IN,
        POST % b"Transfer-Encoding: chunked"
        + b"%x\r\n%b\r\n0\r\n\r\n" % (len(LOGGED_IN), LOGGED_IN),
    ],
    ids=["first", "second", "upgrade", "long", "body", "chunks"],
)
def test_only_the_login_of_each_request_is_overwritten(earlier, size):
    assert passed(earlier + LOGGED_IN * 2, size) == earlier + WITHOUT_LOGIN * 2


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("start", [b"SSH-2.0-OpenSSH\r\n", b"\0\n", UPGRADE + b"\x82\x85\n"])
def test_other_protocols_pass_unchanged(start, size):
    assert passed(start + LOGGED_IN, size) == start + LOGGED_IN
