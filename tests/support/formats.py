"""Writes question-answer rows, whose images are bytes, in each storage format."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq


def tar_bytes(members, time=0):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), time
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def write_tar(path, rows):
    members = []
    for number, row in enumerate(rows):
        members += [(f"{number:06}.{i}.png", data) for i, data in enumerate(row["images"])]
        members.append((f"{number:06}.json", json.dumps({k: v for k, v in row.items() if k != "images"}).encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members))
    return str(path)


def write_parquet(path, rows, group=4):
    images = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    schema = pa.schema([("images", images), ("question", pa.string()), ("answer", pa.string())])
    table = pa.Table.from_pylist(
        [{**row, "images": [{"bytes": data} for data in row["images"]]} for row in rows], schema
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=group)
    return str(path)
