"""How much a client may ask of the server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_tokens: int = 4096  # new tokens in one choice
    max_queue: int = 256  # choices that run or wait, from all clients
    max_body_bytes: int = 2**20
    max_schema_bytes: int = 2**15
    max_logprobs: int = 2**18  # in one response, alternatives included
    client_seconds: float = 30  # to send a body, and to take in each part of a response
    shutdown_seconds: int = 120  # for running requests to finish in
