"""S3, and the servers that speak its protocol."""

from __future__ import annotations

import base64
import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

from .driver import AbsentError, Driver, s3_answer

DEADLINE_SECONDS = 300.0  # for one request: botocore's timeouts miss a server that stops reading
# Since botocore 1.36, uploads over TLS would end in a trailer that many servers but Amazon's refuse.
_S3_DEFAULTS = {"read_timeout": 60, "request_checksum_calculation": "when_required"}


class S3Store:
    """Nearly plain requests, because s3fs takes a missing bucket for a missing file, and cannot retry one part."""

    def __init__(self, driver: Driver) -> None:
        from botocore.config import Config

        self._driver, self._files = driver, driver.files
        self._files.retries = 1  # or its attempts and botocore's would multiply ours
        self._files.max_concurrency = 1  # or it asks for the size first, and that answer does not say what is missing
        self._files.config_kwargs = {
            **{name: value for name, value in _S3_DEFAULTS.items() if name in Config.OPTION_DEFAULTS},
            **self._files.config_kwargs,
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }

    def entries(self, location: str) -> dict[str, int | None]:
        bucket, prefix, _ = self._files.split_path(location)
        query = {"Bucket": bucket, "Prefix": f"{prefix}/" if prefix else "", "Delimiter": "/"}
        found: dict[str, int | None] = {}
        while True:
            page = self._driver.retried(lambda: self._call("list_objects_v2", **query))
            if "IsTruncated" not in page:
                raise OSError("the answer is not an S3 listing; check the endpoint")
            found |= {item["Key"].rpartition("/")[2]: item["Size"] for item in page.get("Contents", ())}
            found |= {item["Prefix"].split("/")[-2]: None for item in page.get("CommonPrefixes", ())}
            if not page["IsTruncated"]:
                return {name: size for name, size in found.items() if name}  # a console's mark for the folder itself
            query["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, location: str, start: int | None = None, end: int | None = None) -> bytes:
        try:
            return bytes(self._files.cat_file(location, start=start, end=end, timeout=DEADLINE_SECONDS))
        except OSError as error:
            if s3_answer(error)[1] == "NoSuchKey":
                raise AbsentError from None
            if s3_answer(error)[0] == 416:  # the range lies past the end
                return b""
            raise

    def write(self, location: str, parts: list[list[memoryview]]) -> None:
        target = self._target(location)
        if len(parts) == 1:
            self._driver.retried(lambda: self._call("put_object", **_body(parts[0], target), **target))
            return
        try:
            self._upload(target, parts)
        except OSError as error:
            if s3_answer(error)[1] != "NoSuchUpload":
                raise
            self._upload(target, parts)  # the server restarted, or it finished and its answer was lost

    def remove(self, location: str) -> None:
        try:
            self._call("delete_object", **self._target(location))
        except OSError as error:
            if s3_answer(error)[1] != "NoSuchKey":
                raise

    def _upload(self, target: dict[str, str], parts: list[list[memoryview]]) -> None:
        begun = self._driver.retried(lambda: self._call("create_multipart_upload", **target))
        upload = {**target, "UploadId": begun["UploadId"]}
        proofs = ("ETag", f"Checksum{begun.get('ChecksumAlgorithm')}")

        def send(number: int) -> dict[str, Any]:
            answer = self._call("upload_part", PartNumber=number, **_body(parts[number - 1], target), **upload)
            return {"PartNumber": number, **{name: answer[name] for name in proofs if name in answer}}

        try:
            sent = {"Parts": self._driver.each(send, range(1, len(parts) + 1))}
            self._driver.retried(lambda: self._call("complete_multipart_upload", MultipartUpload=sent, **upload))
        except BaseException:
            with contextlib.suppress(Exception):
                self._driver.retried(lambda: self._call("abort_multipart_upload", **upload))
            raise

    def _target(self, location: str) -> dict[str, str]:
        bucket, key, _ = self._files.split_path(location)
        return {"Bucket": bucket, "Key": key}

    def _call(self, method: str, **parameters: Any) -> Any:
        return self._files.call_s3(method, timeout=DEADLINE_SECONDS, **parameters)


def _body(views: list[memoryview], target: Mapping[str, str]) -> dict[str, bytes | str]:
    """With MD5, the one proof of an undamaged upload that every server knows."""
    data = b"".join(views)
    if target["Bucket"].endswith("--x-s3"):  # but for Amazon's directory buckets, of S3 Express
        return {"Body": data}
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}
