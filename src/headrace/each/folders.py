"""The output folder of an `each` job: which job it holds, and where each store's own run lies.

Every store is an ordinary run in a folder of its own, so it resumes and updates as any run does. That folder is
`<store>/` where the job gives arrays, and else a hidden one. A small store has a record in its place.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from headrace.each.plan import EachPlan
from headrace.each.records import record_path
from headrace.engine.resume.folder import FOLDER, Manifest, OutputFolder
from headrace.engine.resume.identity import WORKLOADS, Facts, Identity, Key, differences, facts_from_json
from headrace.errors import InputError
from headrace.job import Job
from headrace.storage.writing.durable import remove, sync, writing

HIDDEN = f"{FOLDER}/stores"

_EACH = Key("job", "", "each")
_STORES = "each store"
"""The key of the stores' folders among a manifest's decisions. No workload can have that name."""
_OF_THE_JOB = ("parameter", "code", "value", "source")
"""The kinds of facts that all stores share."""


class StoreFolders:
    """Refuses, when it is made, a folder that the job must not use. Only `settle` writes."""

    def __init__(self, plan: EachPlan, device_kind: str) -> None:
        job = plan.job
        self.output, self._settings = OutputFolder(job.out), job.settings
        self.tables, self.are_shown = plan.tables, plan.gives_arrays
        self.by_store = {
            str(store.location): store.name if self.are_shown else _hidden(store.location)
            for store in plan.stores
        }
        """By a store's location, its folder inside the output."""
        self._identity = Identity(_shared(plan.first.identity.facts), plan.first.identity.defaults)
        self.manifest = Manifest(self._identity.to_json(), device_kind, {_STORES: self.by_store}, self.tables)
        self.output.check_free(self.tables, [*self.by_store, *plan.first.input_files()])
        self.found = self.output.manifest()
        self._earlier: dict[str, str] = self.found.decisions.get(_STORES, {}) if self.found else {}
        self.resumes = bool(self.found and self._can_resume(self.found))
        if self.found and not self.resumes:
            self.output.refuse_users_files(self.found.results)
        for location, folder in self._earlier.items():
            if not self.resumes or location not in self.by_store:
                self._refuse_users_files(folder)
        if self.are_shown:
            self._refuse_taken_names()

    @property
    def has_new_stores(self) -> bool:
        return self._earlier.keys() != self.by_store.keys()

    def settle(self) -> None:
        """Make the folder this job's. In this order, every store's folder is in the manifest at all times."""
        output = self.output
        if output.manifest() != self.found:
            raise InputError(f"Another run has just used {output.out}. Run the same command again.")
        output.clear_temporaries()
        kept = {where: old for where, old in self._earlier.items() if self.resumes and where in self.by_store}
        moved = {old: self.by_store[where] for where, old in kept.items() if old != self.by_store[where]}
        with writing(output.out):
            if not self.resumes or moved or (self.are_shown and len(kept) < len(self._earlier)):
                output.withdraw()
            for where in self._earlier.keys() - kept.keys():
                self._discard(self._earlier[where])
            if len(kept) < len(self._earlier) and (output.out / HIDDEN).is_dir():
                sync(output.out / HIDDEN)  # A record of the earlier job must not come back after a power cut.
            self._move(moved)
            if not self.are_shown:
                (output.out / HIDDEN).mkdir(exist_ok=True)
        if not self.resumes:
            output.start_afresh(self.manifest)
        elif self.manifest != self.found:
            output.write_manifest(self.manifest)
        with writing(output.out):
            sync(output.working)  # The manifest's name comes before any store's results.

    def _can_resume(self, found: Manifest) -> bool:
        out, settings = self.output.out, self._settings
        has_work = any(self._holds_work(folder) for folder in self._earlier.values())
        if not (has_work or self.output.holds_work(found)) or (
            settings.overwrite and self.output.is_complete()
        ):
            return False
        if _STORES in found.decisions:
            changes = differences(facts_from_json(found.identity), self._identity)
        else:
            changes = ["it was run without --each"]
        gone = [where for where, old in self._earlier.items() if where not in self.by_store]
        gone = [where for where in gone if self._holds_work(self._earlier[where])]
        if settings.overwrite:
            return not changes
        if changes:
            raise InputError(
                f"{out} holds the results of another job: {'; '.join(changes[:5])}. "
                "Choose another --out, or replace them with --overwrite."
            )
        if gone and not settings.update:
            more = f" and {len(gone) - 1:,} more" if len(gone) > 1 else ""
            raise InputError(
                f"{out} holds the results of {gone[0]}{more}, which this job does not name. "
                "Choose another --out, or drop those results with --update."
            )
        return True

    def _holds_work(self, folder: str) -> bool:
        output = OutputFolder(self._inside(folder))
        manifest = output.manifest()
        return bool(manifest and output.holds_work(manifest)) or record_path(output.out).is_file()

    def _refuse_users_files(self, folder: str) -> None:
        output = OutputFolder(self._inside(folder))
        manifest = output.manifest()
        if manifest:
            output.refuse_users_files(manifest.results)

    def _refuse_taken_names(self) -> None:
        """An output folder that is the stores' own would have a store in the place of its results."""
        ours = {str(step) for old in map(Path, self._earlier.values()) for step in (old, *old.parents)}
        for folder in self.by_store.values():
            path = self.output.out / folder
            if folder not in ours and os.path.lexists(path) and not (path / FOLDER).is_dir():
                raise InputError(
                    f"{path} exists, and the arrays of that store would go there. Choose another --out."
                )

    def _discard(self, folder: str) -> None:
        """Remove what headrace wrote in a store's folder, and then the folder if that leaves it empty."""
        output = OutputFolder(self._inside(folder))
        manifest = output.manifest()
        if manifest:
            output.start_afresh(manifest)
        remove(output.working)
        if folder.startswith(HIDDEN):
            remove(record_path(output.out))
        self._remove_if_empty(folder)

    def _move(self, moved: dict[str, str]) -> None:
        """Names grow when a new store ends as an old one does, and shrink when that store goes."""
        for old, new in moved.items():
            # By way of a hidden name, since the new folder may lie inside the old.
            waiting, target = self._inside(_hidden(old)), self._inside(new)
            if self._inside(old).exists() and not waiting.exists():
                waiting.parent.mkdir(exist_ok=True)
                self._inside(old).rename(waiting)
                self._remove_if_empty(old)
            if waiting.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                waiting.rename(target)
                sync(target.parent)

    def _remove_if_empty(self, folder: str) -> None:
        for step in (Path(folder), *Path(folder).parents[:-1]):
            with suppress(OSError):
                (self.output.out / step).rmdir()

    def _inside(self, folder: str) -> Path:
        if Path(folder).is_absolute() or ".." in Path(folder).parts or not Path(folder).parts:
            raise self.output.damaged()
        return self.output.out / folder


def refuse_folder_of_each(job: Job) -> None:
    """For a job without `each`, which would see no work of its own kind in that folder."""
    found = OutputFolder(job.out).manifest()
    if found and _STORES in found.decisions and not job.settings.overwrite:
        raise InputError(
            f"{job.out} holds the results of another job: it was run with --each. "
            "Choose another --out, or replace them with --overwrite."
        )


def _hidden(location: str) -> str:
    """It follows the store's location, since its name changes with the other stores."""
    return f"{HIDDEN}/{hashlib.sha256(os.fsencode(str(location))).hexdigest()[:16]}"


def _shared(facts: Facts) -> Facts:
    shared = {key: value for key, value in facts.items() if key == WORKLOADS or key.kind in _OF_THE_JOB}
    return shared | {_EACH: True}
