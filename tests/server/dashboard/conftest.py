import pytest


@pytest.fixture
def fetch(http_server, http_client, http_port):
    def fetch(path, body=None, **headers):
        options = {"method": "GET" if body is None else "POST", "body": body, "headers": headers}
        url = f"http://127.0.0.1:{http_port}/{path}"
        return http_client.fetch(url, raise_error=False, follow_redirects=False, **options)

    return fetch
