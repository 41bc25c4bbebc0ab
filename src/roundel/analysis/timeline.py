"""Writes a profile in Chrome's trace event format, which Perfetto and chrome://tracing draw."""

import json

from roundel.analysis.profile import Profile
from roundel.files import PathLike, replacing


def write_trace(profile: Profile, model_name: str, path: PathLike) -> None:
    """Writes one typical run: each step lasts its median time, and starts as the last ends."""
    place = {"pid": 1, "tid": 1}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "args": {"name": model_name}, **place}
    ]
    start = 0.0
    for layer in profile.layers:
        name = "+".join(layer.operators)
        span = {"ts": start, "dur": layer.microseconds}
        events.append({"ph": "X", "name": name, **span, **place, "args": layer._asdict()})
        start += layer.microseconds
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode())
