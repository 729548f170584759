"""What limits a job and what would help, in plain words, from its card."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.units import KiB, format_bytes, format_rate, format_seconds

Advice = dict[str, Any]
"""`kind` and `text`; a sweep adds the `gain` and its `basis`."""

_SMALL_CHUNK_BYTES = 128 * KiB
_WASTEFUL_AMPLIFICATION = 1.3
_UNEVEN = 1.25
_TOO_SHORT_TO_TUNE_SECONDS = 5
_STAGED = "(staged copy "
"""Text that is in the name of a pass that stages a copy."""


def judge(card: Mapping[str, Any]) -> dict[str, Any]:
    """The `verdict` and `advice` of a run."""
    if card["status"] != "complete":
        return {"verdict": f"The run is {card['status']}. The same command resumes it.", "advice": []}
    if not card["input_bytes"]:
        return {
            "verdict": "Every part was already done, so this run only gathered the results.",
            "advice": [],
        }
    verdict = (
        f"{format_bytes(card['input_bytes'])} took {format_seconds(card['seconds'])}, at "
        f"{format_rate(card['bytes_per_second'])}. {limit_in_words(card['bottleneck'], card)}"
    )
    if card["bottleneck"] == "compute" and _had_only_first_batches(card):
        verdict += (
            " The job had too few batches to tell that from compiling it, which only first batches wait for."
        )
    advice = [*remedies(card["bottleneck"], card), *troubles(card)]
    streaming_seconds = max(worker["active_seconds"] for worker in card["workers"])
    if (
        "rule of thumb" in card["settings_sources"].values()
        and streaming_seconds > _TOO_SHORT_TO_TUNE_SECONDS
    ):
        text = (
            "These settings are a rule of thumb. A sweep finds faster ones, and says what each remedy gains."
        )
        command = card["command"]
        if command and "stores" in card:  # `headrace tune` takes one store.
            command += " --tune"
        else:
            command = command.replace("headrace run", "headrace tune", 1)
        advice.insert(0, {"kind": "settings", "text": text, "command": command})
    return {"verdict": verdict, "advice": advice}


def on_cpu(card: Mapping[str, Any]) -> bool:
    """Whether a run or a sweep computed on the CPU. A cluster's devices are named like `host/cpu`."""
    return bool(card["hardware"]["devices"][0].rpartition("/")[2] == "cpu")


def limit_in_words(bottleneck: str, card: Mapping[str, Any]) -> str:
    if bottleneck == "overhead":
        return (
            "No stage is the limit: most of the time is overhead, such as starting, compiling and committing."
        )
    limiting, device = _limiting_pass(card), "CPU" if on_cpu(card) else "GPU"
    decoder = "GPU" if any(array["route"] == "device" for array in limiting["inputs"]) else "CPU"
    limit = {
        "read": "reading the store",
        "decode": f"decompressing chunks on the {decoder}",
        "upload": "copying the data to the GPU",
        "compute": f"the computation itself, on the {device}",
        "download": "copying the results" if on_cpu(card) else "copying the results back from the GPU",
        "write": "compressing and writing the results",
    }[bottleneck]
    where = f", in the pass {limiting['name']!r}" if len(card["passes"]) > 1 else ""
    return f"The limit is {limit}{where}."


def remedies(bottleneck: str, card: Mapping[str, Any]) -> list[Advice]:
    """What would ease this bottleneck, the likeliest first."""
    if bottleneck != "overhead" and _STAGED in _limiting_pass(card)["name"]:
        text = "Each run first copies the store into smaller tiles. `headrace rechunk` makes that copy once."
        return [{"kind": "chunks", "text": text}]
    loading = _loading_remedies(bottleneck, card) if bottleneck in ("read", "decode", "upload") else ()
    return [{"kind": kind, "text": text} for kind, text in (*loading, *_other_remedies(bottleneck, card))]


def troubles(measured: Mapping[str, Any]) -> Iterator[Advice]:
    """Faults of the machine, whatever the bottleneck."""
    workers = measured["workers"]
    if measured["imbalance"] > _UNEVEN:
        slowest = min(workers, key=lambda worker: worker["bytes_per_second"])
        text = (
            f"The worker {slowest['name']} on {slowest['device']} takes {measured['imbalance']:.2g} times the "
            "mean for each byte. Check whether something else is using its device or its cores."
        )
        yield {"kind": "workers", "text": text}
    for worker in workers:
        reasons = (worker["nvml"] or {}).get("throttling")
        if reasons:
            # Each worker of a cluster may call its own GPU cuda:0.
            device = f"{worker['device']} of {worker['name']}" if len(workers) > 1 else worker["device"]
            yield {"kind": "device", "text": f"{device} was slowed by {' and '.join(reasons)}."}


def _loading_remedies(bottleneck: str, card: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    limiting = _limiting_pass(card)
    main, amplification = limiting["inputs"][0], limiting["amplification"]
    chunk_bytes = math.prod(main["chunks"]) * np.dtype(main["dtype"]).itemsize
    raw = not set(main["codecs"]) - {"bytes", "transpose", "crc32c"}
    rewrite = "`headrace rechunk` writes such a copy."
    if amplification > _WASTEFUL_AMPLIFICATION:
        yield (
            "chunks",
            f"Each chunk is decoded {amplification:.2g} times. Use smaller chunks, or more memory.",
        )
    if chunk_bytes < _SMALL_CHUNK_BYTES and math.prod(main["shape"]) > 100 * math.prod(main["chunks"]):
        yield (
            "chunks",
            f"Chunks of {format_bytes(chunk_bytes)} cost more to handle than ones of a few MiB. {rewrite}",
        )
    if bottleneck == "read" and "://" in card["store"]:
        yield (
            "storage",
            "Copy the store to a local disk, or run nearer to it; --cache keeps it for later runs.",
        )
    elif bottleneck == "read" and "diagnosis" in card and card["diagnosis"]["cache"]["expected"] == "cached":
        yield "storage", "The store is read from memory already, so it takes more cores to read it faster."
    elif bottleneck == "read":
        yield (
            "storage",
            "Put the store on faster storage. If it is read from memory already, more cores help.",
        )
    if bottleneck != "decode" and raw:
        yield "codec", f"A store compressed with zstd or LZ4 has fewer bytes to move. {rewrite}"
    elif bottleneck == "decode" and not main["decodable_on_device"] and not on_cpu(card):
        yield "codec", f"The GPU decodes zstd and LZ4 faster, but not here: {main['route_reason']}. {rewrite}"
    elif bottleneck == "decode" and any("lz4" in codec for codec in main["codecs"]):
        yield "codec", f"An uncompressed store needs no decoding, but takes more space. {rewrite}"
    elif bottleneck == "decode":
        yield "codec", "LZ4 decodes faster. `headrace rechunk --codec lz4` writes such a copy."


def _other_remedies(bottleneck: str, card: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if bottleneck == "compute" and on_cpu(card):
        yield "device", "Run it on a GPU, or on more cores."
    elif bottleneck == "compute":
        yield (
            "workers",
            "Add GPUs: each takes parts of its own. `headrace tune --counters` examines the kernel.",
        )
    elif bottleneck == "upload":
        yield "workers", "Add GPUs: each has a link of its own."
    elif bottleneck in ("download", "write"):
        yield "output", "Write less, such as fewer outputs or a narrower type, or put --out on a faster disk."
    elif bottleneck == "overhead":
        yield (
            "size",
            "If the job is this small, nothing needs doing; if not, raise --batch-size or --part-size.",
        )


def _limiting_pass(card: Mapping[str, Any]) -> Mapping[str, Any]:
    """The pass in which the bottleneck took the most time. Of a sweep, it is the pass that was timed."""
    name = card.get("measured", card).get("limiting_pass")
    passes: list[Mapping[str, Any]] = card["passes"]
    return next((each for each in passes if each["name"] == name), passes[-1])


def _had_only_first_batches(card: Mapping[str, Any]) -> bool:
    lanes = sum(each["batches_in_flight"] for each in card["passes"]) * len(card["workers"])
    return bool(card["counts"]["batches"] <= lanes)
