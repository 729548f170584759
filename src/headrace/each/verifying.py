"""Checking an `each` run: some stores against a recomputation, and the joined tables against all stores' own."""

import random
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from headrace.each.joining import tables_are_joined
from headrace.each.plan import TABLE_SUFFIX
from headrace.engine.card import Card
from headrace.formats.sharing import sharing
from headrace.storage import versions
from headrace.workloads.models.setup import sharing_states

_MOST_STORES = 10


def verify_stores(
    out: Path,
    card: Card,
    sample_bytes: int | None,
    verify_store: Callable[[Card, int | None], Card],
    progress: Callable[[int, int], None] | None,
) -> Card:
    """Share the sample among a few stores, drawn anew each time. With None, all of every store is recomputed.

    `verify_store` gets a store's entry in the card and its share, and gives what `verify` found.
    """
    stores = card["stores"]
    drawn = (
        range(len(stores))
        if sample_bytes is None
        else random.sample(range(len(stores)), min(len(stores), _MOST_STORES))
    )
    chosen = [stores[number] for number in sorted(drawn)]
    share_bytes = sample_bytes and max(sample_bytes // len(chosen), 1)
    findings, done_bytes = [], 0
    with sharing(), sharing_states(uuid.uuid4().hex):
        for store in chosen:
            findings += [
                {"store": store["name"], **found} for found in verify_store(store, share_bytes)["workloads"]
            ]
            done_bytes += store["input_bytes"]
            if progress:
                progress(done_bytes, sum(each["input_bytes"] for each in chosen))
    tables = dict(_check_tables(out, card))
    return {
        "format": versions.VERIFICATION,
        "ok": all(found["ok"] for found in findings) and all(tables.values()),
        "workloads": findings,
        "stores_total": len(stores),
        "joined_tables": tables,
    }


def _check_tables(out: Path, card: Card) -> Iterator[tuple[str, bool]]:
    for workload in card["workloads"]:
        for name in filter(lambda name: name.endswith(TABLE_SUFFIX), workload["results"]):
            stores = [store for store in card["stores"] if name in store["results"]]
            yield (
                name,
                tables_are_joined(out / name, {store["name"]: out / store["folder"] for store in stores}),
            )


def describe_stores(card: Mapping[str, Any]) -> list[str]:
    """The lines of a verification's summary that are about all stores."""
    checked = {found["store"] for found in card["workloads"]}
    wrong = {found["store"] for found in card["workloads"] if not found["ok"]}
    lines = [
        f"The CPU recomputed {len(checked):,} of the {card['stores_total']:,} stores: "
        + (f"{len(wrong):,} of them DIFFER." if wrong else "all agree.")
    ]
    for name, is_right in card["joined_tables"].items():
        lines.append(f"{name} {'holds' if is_right else 'DIFFERS from'} the rows of every store.")
    return lines
