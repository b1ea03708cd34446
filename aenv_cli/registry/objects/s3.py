"""A store under a prefix of an S3 bucket."""

import base64
import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError, SSLError
from botocore.exceptions import ConnectionError as ConnectionFailed
from urllib3.exceptions import HTTPError

from aenv_cli.errors import AenvError, Conflict, CorruptData, RemoteError
from aenv_cli.registry.access import Access
from aenv_cli.registry.environment import environment
from aenv_cli.registry.objects import Entry, within_limit
from aenv_cli.registry.objects.aws import Connection, Settings
from aenv_cli.registry.objects.s3_errors import NoSuchKey, NotOffered, Verb, blames_keys, refusal
from aenv_cli.registry.objects.s3_options import BucketOptions
from aenv_cli.registry.retry import (
    REQUEST_PATIENCE_SECONDS,
    TRANSFER_PATIENCE_SECONDS,
    Backoff,
    NoCredentials,
    Refused,
    one_line,
    retrying,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

T = TypeVar("T")

# S3 takes at most 10,000 parts, each but the last of at least 5 MiB.
PART_BYTES = 8 * 2**20
MAX_PARTS = 10_000
PARALLEL_PARTS = 4
PAGE_SIZE = 1000
_CHUNK_BYTES = 2**20
# A host that has been writing one small object for this long is taken for dead.
ABANDONED_INTENT_SECONDS = 60
_INTENT_PATIENCE_SECONDS = 90


class S3Store:
    def __init__(self, location: str, access: Access) -> None:
        self.location = location
        self._bucket, _, self._prefix = f"{location}/".removeprefix("s3://").partition("/")
        self._connection = Connection(access)
        self._options = BucketOptions.of(environment(access))
        # An unreachable bucket fails in seconds. One that has answered before gets time to come back.
        self._patience = REQUEST_PATIENCE_SECONDS

    def stream(self, key: str, start: int, end: int) -> Generator[bytes, None, None]:
        with self._client("read", key, waits_for_keys=True) as s3:
            reply = s3.get_object(**self._at(key), Range=f"bytes={start}-{end - 1}")
            with closing(reply["Body"]) as body:
                sent = reply.get("ContentRange", "bytes 0-")
                if not sent.startswith(f"bytes {start}-"):
                    message = f"cannot read {self.location}/{key}: the reply holds another range"
                    raise CorruptData(message, hint="the server, or a proxy before it, must honour Range")
                while start < end and (chunk := body.read(min(end - start, _CHUNK_BYTES))):
                    start += len(chunk)
                    yield chunk

    def get(self, key: str, limit: int) -> bytes | None:
        def read(s3: "S3Client") -> bytes:
            data = bytearray()
            with closing(s3.get_object(**self._at(key))["Body"]) as body:
                while len(data) <= limit and (chunk := body.read(_CHUNK_BYTES)):
                    data += chunk
            return bytes(data)

        with suppress(NoSuchKey):
            return within_limit(self, key, self._call("read", key, read), limit)
        return None

    def stat(self, key: str) -> Entry | None:
        with suppress(NoSuchKey):
            reply = self._call("read", key, lambda s3: s3.head_object(**self._at(key)))
            return Entry(key, reply["ContentLength"], reply["LastModified"].timestamp())
        return None

    def put(self, key: str, data: bytes, *, replace: bool = True) -> bool:
        if replace:
            self._put(key, data)
            return True
        backoff = Backoff(_INTENT_PATIENCE_SECONDS)
        while self.stat(key) is None:
            with self._intent_to_write(key) as is_alone:
                if is_alone:
                    return self.stat(key) is None and self._put_if_absent(key, data)
            busy = f"cannot write to {self.location}: other hosts keep {key} busy"
            backoff.wait(RemoteError(busy, hint="try again later"))
        return False

    def _put(self, key: str, data: bytes, **conditions: Any) -> None:
        request = self._at(key) | self._options.for_new_objects | _checked(data) | conditions
        self._call("write to", key, lambda s3: s3.put_object(**request))

    def _put_if_absent(self, key: str, data: bytes) -> bool:
        try:
            self._put(key, data, IfNoneMatch="*")
        except Conflict:
            return False
        except NotOffered:
            self._put(key, data)
        return True

    @contextmanager
    def _intent_to_write(self, key: str) -> Iterator[bool]:
        """Yield whether no other host is about to write `key`, since some servers ignore If-None-Match.

        Each host leaves a mark and only then looks for others, so of two hosts at least one sees the other.
        """
        folder, slash, _ = key.rpartition("/")
        # Named like a partial file, which a collection removes if its writer was killed.
        prefix = f"{folder}{slash}.{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        mark = f"{prefix}{os.urandom(8).hex()}.partial"
        try:
            self._put(mark, b"")
            times = {entry.key: entry.modified for entry in self.entries(prefix)}
            horizon = times.pop(mark, 0) - ABANDONED_INTENT_SECONDS
            yield all(modified < horizon for modified in times.values())
        finally:
            with suppress(AenvError):
                self.delete(mark)

    def upload(self, key: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        size = path.stat().st_size
        if size <= PART_BYTES:
            self.put(key, path.read_bytes())
            on_bytes(size)
            return
        new = self._at(key) | self._options.for_new_objects
        begun = self._call("write to", key, lambda s3: s3.create_multipart_upload(**new))
        upload = {**self._at(key), "UploadId": begun["UploadId"]}
        try:
            parts = self._upload_parts(key, upload, path, on_bytes)
            self._complete(key, upload | {"MultipartUpload": {"Parts": parts}}, size)
        except BaseException:
            with suppress(AenvError), self._client("write to", key) as s3:
                s3.abort_multipart_upload(**upload)
            raise

    def entries(self, prefix: str) -> list[Entry]:
        request: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix + prefix, "Delimiter": "/"}
        request |= self._options.for_all
        found = []
        while True:
            page = self._call("list", prefix, lambda s3: s3.list_objects_v2(**request, MaxKeys=PAGE_SIZE))
            for item in page.get("Contents", []):
                key = item["Key"].removeprefix(self._prefix)
                found.append(Entry(key, item["Size"], item["LastModified"].timestamp()))
            if not page.get("IsTruncated"):
                return found
            # A listing cut short would make live blobs look like garbage.
            if page.get("NextContinuationToken") in (None, request.get("ContinuationToken")):
                message = f"cannot list {self.location}: the server does not page its listing"
                raise Refused(message, hint="it must support ListObjectsV2")
            request["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, key: str) -> None:
        with suppress(NoSuchKey):
            self._call("delete from", key, lambda s3: s3.delete_object(**self._at(key)))

    def _upload_parts(
        self, key: str, upload: dict[str, Any], path: Path, on_bytes: Callable[[int], None]
    ) -> list["CompletedPartTypeDef"]:
        size = path.stat().st_size
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))

        def send(index: int) -> tuple["CompletedPartTypeDef", int]:
            data = os.pread(file.fileno(), part_bytes, index * part_bytes)
            request = {**upload, **_checked(data), "PartNumber": index + 1}
            reply = self._call("write to", key, lambda s3: s3.upload_part(**request))
            return {"PartNumber": index + 1, "ETag": reply["ETag"]}, len(data)

        parts = []
        with path.open("rb") as file:
            pool = ThreadPoolExecutor(PARALLEL_PARTS)
            try:
                for part, length in pool.map(send, range(-(-size // part_bytes))):
                    parts.append(part)
                    on_bytes(length)
            finally:
                pool.shutdown(cancel_futures=True)
        return parts

    def _complete(self, key: str, request: dict[str, Any], size: int) -> None:
        try:
            self._call("write to", key, lambda s3: s3.complete_multipart_upload(**request))
        except Refused:
            # If only the reply to an earlier try was lost, the upload is gone and the object is there.
            entry = self.stat(key)
            if not entry or entry.size != size:
                raise

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key, **self._options.for_all}

    def _call(self, verb: Verb, key: str, request: Callable[["S3Client"], T]) -> T:
        def attempt() -> T:
            with self._client(verb, key) as s3:
                return request(s3)

        result = retrying(attempt, self._patience)
        self._patience = TRANSFER_PATIENCE_SECONDS
        return result

    @contextmanager
    def _client(self, verb: Verb, key: str, *, waits_for_keys: bool = False) -> Iterator["S3Client"]:
        """Lend a client for one request, and turn its errors into ours."""
        step = f"cannot {verb} {self.location}"
        try:
            s3, used = self._connection.client(), self._connection.settings
            yield s3
        except (NoCredentials, Refused) as error:
            raise type(error)(f"{step}: {error.message}", hint=error.hint) from error
        except ClientError as error:
            signed = bool(used.access_key)
            ours = refusal(error, verb, self.location, key, signed=signed)
            if blames_keys(error, signed=signed) and (self._renew(used) or waits_for_keys):
                raise NoCredentials(ours.message, hint=ours.hint) from error
            raise ours from error
        except (BotoCoreError, HTTPError) as error:
            if isinstance(closed := error.__context__, Refused):
                raise Refused(f"{step}: {closed.message}", hint=closed.hint) from error
            server = one_line(self._connection.settings.endpoint or "Amazon S3")
            if isinstance(error, SSLError) and "EOF" not in str(error):
                message = f"{step}: TLS with {server} fails: {one_line(error.kwargs['error'])}"
                raise Refused(message, hint="name a private authority in AWS_CA_BUNDLE") from error
            if isinstance(error, ConnectionFailed | HTTPClientError | IncompleteReadError | HTTPError):
                hint = "check AWS_ENDPOINT_URL, the network and HTTPS_PROXY"
                raise RemoteError(f"{step}: {server} does not answer", hint=hint) from error
            raise Refused(f"{step}: {one_line(error)}", hint="check the URL and the AWS settings") from error

    def _renew(self, rejected: Settings) -> bool:
        """Tell whether another try may have better keys."""
        try:
            return self._connection.renew(rejected)
        except NoCredentials:
            return True
        except AenvError:
            return False


def _checked(data: bytes) -> dict[str, Any]:
    checksum = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(checksum).decode()}
