"""Opens the object that a pointer in a thread names. A request names a place in the state, never a bucket or a key."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from agentdebug.access import audit, places
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import require
from agentdebug.core.errors import BadInput, Denied, NotFound
from agentdebug.masking import mask, mask_text, under_secret
from checkpoints.history.paths import lookup, parse_path
from checkpoints.history.pointers import Pointer, pointer_of, pointers_in
from checkpoints.history.reader import Reader, batched
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES
from checkpoints.history.storage.rows import Ref
from checkpoints.history.values import Path, Value
from checkpoints.objects import previews, s3
from checkpoints.threads.documents import label_of
from checkpoints.threads.registry import source_of

HASHING_SECONDS = 120
_STEPS_SEARCHED = 2_000


@dataclass(frozen=True)
class FoundPointer:
    """A pointer that was found in a thread, with the user who asked for it."""

    user: User
    place: Place
    origin: str  # the source, or that of a fork's origin
    checkpoint_id: str
    path: Path
    pointer: Pointer

    def stream(self, first: int | None = None) -> s3.Stream:
        return s3.Stream(s3.bucket_for(self.pointer, self.origin), self.pointer, first=first)

    def record(self, action: str) -> None:
        where = {"source": self.place.source, "thread_id": self.place.thread_id, "checkpoint_id": self.checkpoint_id}
        audit.record(self.user, action, uri=self.pointer.uri, version_id=self.pointer.version, **where)


def find(source: str, thread_id: str, at: str, path: str, *, by: User) -> FoundPointer:
    note_read(by, source, thread_id)
    keys, place = parse_path(path), Place(source, thread_id)
    if under_secret(keys):
        raise Denied(f"{label_of(keys)} is masked, so the object that it points to is not shown.")
    with source_of(source, thread_id).read() as reader:
        ref = reader.locate(thread_id, at) if at else reader.head(thread_id).header.ref
        state = reader.states.at(ref, [str(keys[0])]).channels
    pointer, around = pointer_of(lookup(state, keys)), pointer_of(lookup(state, keys[:-1])) if keys[1:] else None
    if pointer is None:
        raise NotFound(f"The state has no pointer to S3 at {label_of(keys)} at this step.")
    if around and around.uri == pointer.uri:  # the URI's neighbours say which version, and what to expect
        pointer = around
    origin = places.original(place)
    if places.is_copy(place) and not _stands_in(origin, pointer):
        raise Denied("Only this fork has this pointer. An object is read only if the original thread points to it.")
    return FoundPointer(by, place, origin.source, ref.id, keys, pointer)


def _stands_in(origin: Place, pointer: Pointer) -> bool:
    """Tells whether the original thread has this pointer. Whoever forks can put any value into the fork."""
    thread_id = origin.thread_id or ""
    with source_of(origin.source, thread_id).read() as reader:
        return any(
            theirs.target == pointer.target and not under_secret(path)
            for values in _written(reader, reader.head(thread_id).header.ref, pointer.bucket)
            for path, theirs in pointers_in(values)
        )


def _written(reader: Reader, head: Ref, text: str) -> Iterator[Value]:
    yield reader.states.at(head).channels
    for refs in batched(reader.rows.mentions(head.thread_id, text.encode(), _STEPS_SEARCHED, any_case=False), 20):
        for writes in reader.rows.writes(refs, MAX_VALUE_BYTES).values():
            yield from ({write.channel: reader.decoder.value(write.blob)} for write in writes)


def promised(found: FoundPointer) -> dict[str, Any]:
    """Returns what the pointer says of its object."""
    pointer = found.pointer
    said = {"uri": pointer.uri, "version_id": pointer.version, "expected_size": pointer.size}
    shown = {key: mask(value, (key,)) for key, value in said.items()}
    return {**shown, "expected_sha256": pointer.sha256, "checkpoint_id": found.checkpoint_id}


def describe(found: FoundPointer) -> dict[str, Any]:
    """Reads the start of the object, and returns its size and its masked preview."""
    with closing(found.stream(previews.BYTES_READ)) as stream:
        data, size = stream.opening(previews.BYTES_READ), stream.size
    found.record("object.previewed")
    size = len(data) if size is None and len(data) < previews.BYTES_READ else size
    preview = previews.preview(data, whole=len(data) == size)
    return {
        "size": size,
        "size_matches": None if None in (size, found.pointer.size) else size == found.pointer.size,
        "modified": mask_text(stream.headers.get("Last-Modified", "")[:40]) or None,
        "kind": preview.kind,
        "preview": preview.text,
        "preview_is_cut": preview.cut,
    }


def verify(found: FoundPointer) -> dict[str, Any]:
    """Hashes the object and compares the result. A checksum from S3 would prove only what S3 believes."""
    if found.pointer.sha256 is None:
        raise BadInput("The pointer has no SHA-256 to check the object against.")
    digest = hashlib.sha256()
    with closing(found.stream()) as stream:
        for chunk in stream.chunks(HASHING_SECONDS):
            digest.update(chunk)
    return {"sha256": digest.hexdigest(), "sha256_matches": digest.hexdigest() == found.pointer.sha256}


def download(found: FoundPointer) -> StreamingHttpResponse:
    require(found.user, "reveal", "download an object, which is not masked", found.place)
    stream = found.stream()
    try:
        found.record("object.downloaded")
    except BaseException:
        stream.close()
        raise
    # Never its own type: a browser must save it, and not run it as a page of ours.
    response = StreamingHttpResponse(stream, content_type="application/octet-stream")
    name = "".join(c if c.isalnum() or c in ".-_ " else "_" for c in found.pointer.key.rpartition("/")[2][-150:])
    response["Content-Disposition"] = content_disposition_header(True, name) or "attachment"
    response["X-Content-Type-Options"] = "nosniff"
    if stream.size is not None:
        response["Content-Length"] = stream.size
    return response
