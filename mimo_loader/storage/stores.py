"""What the Hugging Face hub and S3 need beyond fsspec's own calls."""

import re
from typing import Any

_REPOSITORY = re.compile(r"hf://(?!buckets/)((?:datasets/|spaces/)?[^/]+/[^/@]+)(@refs/(?:convert|pr)/[^/]+|@[^/]+)?")


def repository_of(url: str) -> str | None:
    """The start of the URL that names a repository, with its revision if it has one."""
    found = _REPOSITORY.match(url)
    return found[0] if found else None


def at_newest_commit(filesystem: Any, repository: str) -> str:
    """A branch moves, so a repository is read at one commit from the start of a run to its end."""
    from huggingface_hub import HfApi

    found = filesystem.resolve_path(repository)
    hub = HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
    only: Any = ["sha"]  # or else it lists every file
    commit = hub.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision, expand=only).sha
    return f"{repository.partition('@')[0]}@{commit}"


def read_hub_range(filesystem: Any, path: str, start: int, stop: int) -> bytes:
    """One request: without the megabytes that fsspec would read ahead, and without asking for the file's size."""
    with filesystem.open(path, cache_type="none", size=stop) as file:
        file.seek(start)
        return file.read(stop - start)


async def read_s3_range(filesystem: Any, path: str, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
    """It keeps what the response says of the object, which s3fs's own read throws away."""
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
