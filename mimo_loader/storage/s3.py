"""A ranged read from S3 that keeps what the response says of the object, which s3fs's own throws away."""

from typing import Any


async def read_s3_range(filesystem: Any, path: str, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
    bucket, key, version = filesystem.split_path(path)
    pinned = {"VersionId": version} if version else {}
    response = await filesystem._call_s3(
        "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **pinned
    )
    try:
        data = await response["Body"].read()
    finally:
        response["Body"].close()
    size = response.get("ContentRange", "").rpartition("/")[2]
    return data, {"size": int(size) if size.isdecimal() else None, "ETag": response.get("ETag")}
