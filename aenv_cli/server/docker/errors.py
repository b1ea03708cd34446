"""aenv's errors with Docker's statuses and body."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from aenv_cli.errors import AenvError, InvalidInput
from aenv_cli.server.errors import as_aenv_error, json_response

# Clients know no others.
_STATUSES = {400, 401, 403, 404, 409, 413, 429, 501, 503}


def message_of(error: AenvError) -> str:
    return f"{error.message}; {error.hint}" if error.hint else error.message


def error_response(error: AenvError) -> Response:
    return json_response({"message": message_of(error)}, error.status if error.status in _STATUSES else 500)


def named(error: BaseException) -> AenvError:
    if isinstance(error, HTTPException):
        return error.__cause__ if isinstance(error.__cause__, AenvError) else InvalidInput(error.detail)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return InvalidInput(f"{'.'.join(map(str, problem['loc'][1:])) or 'body'}: {problem['msg']}")
    if isinstance(error, ClientDisconnect):
        return InvalidInput("the request ended early")
    if isinstance(error, UnicodeEncodeError):
        return InvalidInput("the request holds text that is not valid Unicode")
    if isinstance(error, Exception):
        return as_aenv_error(error)
    # The server cancels the requests that are still open when it stops.
    return AenvError("the node stopped before it finished", hint="try again")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(named(error))

    expected = (AenvError, HTTPException, RequestValidationError, ClientDisconnect, UnicodeEncodeError)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, respond)
