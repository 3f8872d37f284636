"""Clients for a gateway's HTTP port."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import openai


def openai_client(served, key="unused", **transport):
    direct = openai.DefaultHttpxClient(trust_env=False, **transport)
    return openai.OpenAI(base_url=served.url + "v1", api_key=key, max_retries=0, http_client=direct)


def connect(served):
    return http.client.HTTPConnection(urlsplit(served.url).netloc, timeout=60)


def open_socket(served, first_bytes):
    parts = urlsplit(served.url)
    connection = socket.create_connection((parts.hostname, parts.port), timeout=60)
    connection.sendall(first_bytes)
    return connection


def send(served, path, body=None, headers=None):
    """The status and the JSON of an answer to exactly these bytes, or to this object."""
    connection = connect(served)
    try:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()
