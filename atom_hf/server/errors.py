"""Errors in OpenAI's form."""

import logging
import traceback

from starlette.responses import JSONResponse

from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

LONGEST_MESSAGE = 500  # characters, as a message may quote the request
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.param, self.code, self.status = param and param[:LONGEST_MESSAGE], code, status

    @property
    def body(self) -> dict[str, object]:
        kinds = {429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, HEADERS.get(self.status))


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(f"{param} is not supported: {reason}", param, "unsupported_parameter")


def internal_error(error: BaseException) -> ApiError:
    """Logs where it was raised, but not its message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with {type(error).__name__}.\n{frames}".rstrip())
    cause = error if isinstance(error, AtomError) else f"The server failed: {type(error).__name__}."
    return ApiError(str(cause), status=500)
