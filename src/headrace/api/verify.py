"""Checking a finished run against a plain recomputation on the CPU."""

import functools
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.api.result import Result
from headrace.devices.machine import find_machine
from headrace.each.listing import list_stores
from headrace.each.records import has_record, unpacked
from headrace.each.verifying import describe_stores, verify_stores
from headrace.engine.chain.fusion import Fusion
from headrace.engine.chain.source import ChainSource
from headrace.engine.planning.memory import budget_of
from headrace.engine.planning.part_layout import Layout, choose_layout
from headrace.engine.planning.passes import Member, earlier_name
from headrace.engine.planning.step import Step
from headrace.engine.prepare import Planned, plan_job
from headrace.engine.publish import with_constants
from headrace.engine.resume.folder import ENDINGS, OutputFolder
from headrace.errors import InputError, WorkloadError
from headrace.job import Job, Store, Workloads, absolute_store, make_job
from headrace.settings import Settings
from headrace.source import Source
from headrace.storage import versions
from headrace.tuning.saved_values import with_recorded_values
from headrace.tuning.sweep import input_bytes
from headrace.units import MiB, parse_bytes
from headrace.urls import Location, is_url
from headrace.verification.recompute import can_widen
from headrace.verification.results import ResultCheck

_SAMPLE_BYTES, _SAMPLE_CORE_SECONDS = 512 * MiB, 30
_ROUNDING = "It differs from a float64 computation, but agrees with one in the workload's own float type."
_NO_FLOAT64 = "It cannot take float64, so it was recomputed in its own float type."


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    out: Path | Location
    card: dict[str, Any] = field(repr=False)
    """For each workload's outputs: the L2, largest and relative errors, and the counts of wrong values and NaN."""

    @property
    def ok(self) -> bool:
        """Whether every output is within its workload's tolerance."""
        return bool(self.card["ok"])

    def summary(self) -> str:
        """A line for each workload and for each of its outputs, as `headrace verify` prints them."""
        is_of_stores = "stores_total" in self.card
        lines = describe_stores(self.card) if is_of_stores else []
        for workload in self.card["workloads"]:
            if is_of_stores and workload["ok"]:
                continue
            subject = f"{workload['name']} of {workload['store']}" if is_of_stores else workload["name"]
            verdict = "agrees with" if workload["ok"] else "DIFFERS from"
            share = f"{workload['recomputed_share']:.1%}".replace(".0%", "%")
            lines.append(f"{subject} {verdict} the CPU, which recomputed {share} of it. {workload['note']}")
            lines += [_line(name, errors) for name, errors in workload["outputs"].items()]
        if not self.ok:
            lines.append(
                "If the store has changed since the run, that is why. Run the job again with --update."
            )
        return "\n".join(line.rstrip() for line in lines)


def verify(
    out: str | Path,
    *,
    sample: str | int | None = None,
    workload: Workloads | None = None,
    store: "Store | None" = None,
    source: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Recompute a finished run on the CPU in float64, and compare within each workload's tolerance.

    The job is taken from the run card. Nothing is written.

    Args:
        out: The run's folder, or its URL in a bucket, from which it is downloaded.
        sample: How much input to recompute, like "2GiB", or "all". By default up to 512 MiB, and less of a slow
            workload. Of a run with `each`, the sample comes from up to ten stores.
        workload: The run's workloads, where the names in the card cannot load them.
        store: The run's input, where the card cannot name it: an xarray or zarr object, or a URL with a token.
        source: Options that replace those in the card, which leaves out their tokens too.
        progress: Called with the input bytes that are done, and their total.

    Returns:
        The errors of each output, and whether all are within tolerance.

    Raises:
        InputError: The run is unfinished, its job cannot be loaded, or the job has changed since.

    Example:
        verification = headrace.verify("results", sample="all")
        assert verification.ok, verification.summary()
    """
    if not is_url(str(out)) and has_record(Path(out)):  # One small store of a run with `each`.
        with unpacked(Path(out)) as folder:
            found = verify(
                folder, sample=sample, workload=workload, store=store, source=source, progress=progress
            )
        return Verification(Path(out), found.card)
    result = Result.open(out)
    if (status := result.card["status"]) != "complete":
        raise InputError(f"The run in {result.out} {ENDINGS[status]}. Run the same job again to finish it.")
    if isinstance(result.out, Location):
        from headrace.buckets.working_copy import downloaded

        with downloaded(result.out) as folder:
            found = verify(
                folder, sample=sample, workload=workload, store=store, source=source, progress=progress
            )
        return Verification(result.out, found.card)
    if "stores" in result.card:
        return _verify_each(result.out, result.card, sample, workload, store, source, progress)
    planned = _plan_again(result, workload, store, source or {})
    steps = list(_steps(planned))
    shares = {step.name: min(_sample_bytes(sample, step) / input_bytes(step), 1) for step in steps}
    total, done = sum(shares[step.name] * input_bytes(step) * len(step.work.members) for step in steps), 0.0

    def advance(size_bytes: int, share: float) -> None:
        nonlocal done
        done += share * size_bytes
        if progress:
            progress(round(min(done, total)), round(total))

    earlier: dict[str, Mapping[str, Any]] = {}
    findings, seed = [], secrets.randbits(32)  # Each call looks at other places.
    staged_constants: dict[str, Mapping[str, Any]] = {}
    for step in steps:
        for member in step.work.members:
            tell = functools.partial(advance, input_bytes(step))
            if member.plan.earlier:
                member = with_constants(member, earlier[earlier_name(member)], planned.source)
            seen: Source = planned.source
            if isinstance(
                member.fusion, Fusion
            ):  # What was staged is gone, so it is computed where it is read.
                seen = ChainSource(planned.source, member.fusion.links, staged_constants)
            audit = functools.partial(ResultCheck, step, member, seen, shares[step.name], seed, advance=tell)
            if member.stages_an_output:
                staged_constants[member.workload.name] = member.plan.constants
            elif member.final:
                findings.append(_finding(member, audit, result.out))
            else:
                earlier[member.name] = audit(widen=False).finished_columns()
    advance(1, total)
    return Verification(
        result.out,
        {"format": versions.VERIFICATION, "ok": all(f["ok"] for f in findings), "workloads": findings},
    )


def _verify_each(
    out: Path,
    card: dict[str, Any],
    sample: str | int | None,
    workload: Workloads | None,
    store: "Store | None",
    source: Mapping[str, Any] | None,
    progress: Callable[[int, int], None] | None,
) -> Verification:
    named = list_stores(Job((), absolute_store(store), out, Settings())) if store is not None else []
    with_tokens = {str(each.location): each.places for each in named}

    def verify_store(entry: dict[str, Any], share_bytes: int | None) -> dict[str, Any]:
        folder, places = out / entry["folder"], with_tokens.get(entry["store"])
        return verify(
            folder, sample=share_bytes or "all", workload=workload, store=places, source=source
        ).card

    sample_bytes = None if sample == "all" else _SAMPLE_BYTES if sample is None else _parse_sample(sample)
    return Verification(out, verify_stores(out, card, sample_bytes, verify_store, progress))


def _finding(member: Member, make_audit: Callable[..., ResultCheck], out: Path) -> dict[str, Any]:
    """A threshold or a long sum in float32 may rightly differ from float64, so that gets a second look.

    So does a workload that cannot take float64 at all, as a float32 network cannot.
    """

    def passes(audit: ResultCheck) -> bool:
        audit.compare(out)
        return all(errors.ok for errors in audit.errors.values())

    audit, note = make_audit(widen=True), ""
    try:
        ok = passes(audit)
    except WorkloadError:
        if not can_widen(member):
            raise
        audit, note = make_audit(widen=False), _NO_FLOAT64
        ok = passes(audit)
    if not ok and not note and can_widen(member):
        narrow = make_audit(widen=False)
        if passes(narrow):
            audit, ok, note = narrow, True, _ROUNDING
    return {
        "name": member.name,
        "ok": ok,
        "note": note,
        "recomputed_share": min(round(audit.recomputed_share, 9), 1.0),
        "outputs": {name: errors.describe() for name, errors in audit.errors.items()},
    }


def _plan_again(
    result: Result, workload: Workloads | None, store: "Store | None", options: Mapping[str, Any]
) -> Planned:
    """Plan the job of the run card, and refuse it if it has changed since the run."""
    card = result.card
    params: dict[str, Any] = {}
    for entry in card["workloads"]:
        params |= {f"{entry['name']}.{name}": entry["params"][name] for name in entry["given"]}
    named = [entry["reference"] for entry in card["workloads"]]
    source = card.get("source") or {"names": [card["store"]], "options": {}}
    if store is None and source.get("is_object"):
        raise InputError(
            f"The run in {result.out} read {card['store']}. From Python, give that object as verify(out, store=...)."
        )
    try:
        job = make_job(
            workload or named,
            source["names"] if store is None else store,
            result.out,
            {} if workload else params,
            _chain_settings(card),
            source={**source["options"], **options},
        )
    except InputError as error:
        raise InputError(
            f"{error} From Python, give the run's workload as verify(out, workload=...)."
        ) from error
    by_name = {each.name: each for each in job.workloads}
    names = [each["name"] for each in card["workloads"]]
    if by_name.keys() != set(names):
        raise InputError(f"The run in {result.out} is of {', '.join(named)}. Give those workloads, or none.")
    planned, manifest = plan_job(with_recorded_values(job, card)), OutputFolder(job.out).manifest()
    changes = planned.changes_since(manifest) if manifest else []
    if changes:
        raise InputError(
            f"The job has changed since its run: {'; '.join(changes[:5])}. Run it again with --update or --overwrite."
        )
    return planned


def _chain_settings(card: Mapping[str, Any]) -> dict[str, Any]:
    entries = card["workloads"]
    saved = [entry["name"] for entry in entries if entry["results"]]
    return {"chain": True, "save": saved} if "chain" in entries[0] else {}


def _steps(planned: Planned) -> Iterator[Step]:
    """In the run's own parts, but reading the store itself where the run read a staged copy."""
    output = OutputFolder(planned.job.out)
    decisions = manifest.decisions if (manifest := output.manifest()) else {}
    for work in planned.passes:
        if work.name in decisions:
            yield Step(work, Layout.from_json(decisions[work.name]), {}, output.working)
        else:
            layout = choose_layout(work, budget_of(find_machine("cpu"), Settings()), None)
            yield Step(work, layout, {}, output.working / "absent")


def _sample_bytes(sample: str | int | None, step: Step) -> float:
    if sample is None:
        return min(_SAMPLE_BYTES, step.work.core_bytes_per_second * _SAMPLE_CORE_SECONDS)
    return input_bytes(step) if sample == "all" else _parse_sample(sample)


def _parse_sample(sample: str | int) -> int:
    try:
        return parse_bytes(sample)
    except ValueError:
        raise InputError(f"The sample cannot be {sample!r}: write a size like 256MiB, or all.") from None


def _line(name: str, errors: Mapping[str, Any]) -> str:
    line = (
        f"  {name}: {errors['values']:,} values, L2 error {errors['l2_error']:.3g}, largest {errors['max_error']:.3g}, "
        f"largest relative {errors['max_relative_error']:.3g}, {errors['nan_mismatches']:,} NaN mismatches"
    )
    return line if errors["ok"] else f"{line}, {errors['wrong']:,} wrong; {errors['first_fault']}"
