"""Tokens, and calls that show only whether they were let in."""

import json

import grpc

TOKENS = {
    "admin": {"token": "secret-of-the-admin", "role": "admin"},
    "read": {"token": "secret-of-the-reader", "role": "read"},
    "infer": {"token": "secret-of-the-caller", "role": "infer"},
    "only-a": {"token": "secret-for-a", "role": "infer", "models": ["a"]},
    "only-trial": {"token": "secret-for-trial", "role": "infer", "models": ["trial"]},
}
ADMIN = TOKENS["admin"]["token"]


def tokens_file(folder, tokens=None):
    new = folder / "tokens.new"
    new.write_text(json.dumps(list(TOKENS.values()) if tokens is None else tokens))
    return new.replace(folder / "tokens.json")


def bearer(who):
    """Headers for a name in `TOKENS`, for any other text as the token, or for nobody."""
    return {"authorization": f"Bearer {TOKENS.get(who, {'token': who})['token']}"} if who else {}


def attempt(channel, method, headers, *messages):
    """The status of a call of any shape. A stream that has begun to answer counts as OK."""
    requests = iter(messages or [b""])
    call = channel.stream_stream(method)(requests, metadata=tuple(headers.items()), timeout=90)
    try:
        next(call, None)
        return "OK", ""
    except grpc.RpcError as error:
        return error.code().name, error.details()
    finally:
        call.cancel()
