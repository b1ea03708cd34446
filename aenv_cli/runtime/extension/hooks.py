"""The calls to the extension."""

import asyncio
import json
from typing import Annotated

import httpx
from pydantic import AfterValidator, BaseModel, Field, JsonValue, ValidationError

from aenv_cli.errors import InvalidInput, LimitExceeded, RemoteError
from aenv_cli.registry.retry import one_line

Params = dict[str, JsonValue]

# They are part of each record and snapshot of their sandbox.
PARAMS_LIMIT = 64 << 10
_SETTING = "custom_extension_url"


def check_params(params: Params) -> Params:
    try:
        size = len(json.dumps(params, ensure_ascii=False, allow_nan=False).encode())
    except ValueError as error:
        raise InvalidInput(f"the extension's parameters are not valid JSON: {error}") from None
    if size > PARAMS_LIMIT:
        raise LimitExceeded(f"the extension's parameters take at most {PARAMS_LIMIT >> 10} KiB of JSON")
    return params


class Answer(BaseModel):
    boot_args: str | None = Field(None, alias="extraBootArgs", pattern=r"^[ -~]*$", max_length=512)
    params: Annotated[Params, AfterValidator(check_params)] | None = Field(
        None, alias="customExtensionParams"
    )


class Hooks:
    def __init__(self, url: str, timeout_ms: int) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InvalidInput(f"{_SETTING} is not an HTTP URL", hint="it begins with http:// or https://")
        self._url, self._timeout_ms = url.rstrip("/"), timeout_ms
        # No proxy of the environment's: the extension acts on this host.
        self._http = httpx.AsyncClient(trust_env=False, timeout=None)

    async def post(self, hook: str, body: Params) -> bytes:
        try:
            async with asyncio.timeout(self._timeout_ms / 1000):
                response = await self._http.post(f"{self._url}/sandbox-hook/{hook}", json=body)
        except TimeoutError:
            raise _failure(hook, f"no answer in {self._timeout_ms} ms") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _failure(hook, str(error) or type(error).__name__) from None
        if not response.is_success:
            raise _failure(hook, f"status {response.status_code}: {one_line(response.text)}")
        return response.content

    async def ask(self, hook: str, body: Params) -> Answer:
        try:
            return Answer.model_validate_json(await self.post(hook, body) or b"{}")
        except ValidationError as error:
            problem = error.errors()[0]
            place = "".join(f"{part}: " for part in problem["loc"])
            raise _failure(hook, f"its answer is not valid: {place}{problem['msg']}") from None

    async def close(self) -> None:
        await self._http.aclose()


def _failure(hook: str, cause: str) -> RemoteError:
    return RemoteError(
        f"the extension's hook {hook} failed: {cause}", hint=f"look at the service that {_SETTING} names"
    )
