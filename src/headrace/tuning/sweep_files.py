"""A sweep's two files, kept current while it runs, so that an interrupted one can go on."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from headrace.devices.machine import Machine
from headrace.engine.prepare import Planned
from headrace.engine.resume.folder import CARD, OutputFolder, read_json
from headrace.errors import InputError
from headrace.storage import versions
from headrace.storage.writing.durable import write_text, writing
from headrace.tuning.parameters import given_tunables
from headrace.tuning.saved import digest, tuning_key
from headrace.tuning.search.trials import TRIALS, Trial, read_trials, write_trials
from headrace.tuning.sweep import TUNING, Sweep

_INTERVAL_SECONDS = 1.0  # Each write waits for the disk, and that is time taken from the trials.


class SweepFiles:
    """Writes `tuning.json` and `trials.parquet`. Use it only while the sweep holds its folder."""

    def __init__(self, sweep: Sweep, planned: Planned, machine: Machine, swept: Collection[str]) -> None:
        self._out, self._due, self._params = sweep.job.out, 0.0, sweep.own_params()
        settings = sweep.job.settings.model_dump(mode="json", exclude={"overwrite"})
        asked: list[Any] = [sweep.job.store, sweep.lists, settings]
        if self._params:
            asked += [given_tunables(sweep.job), list(swept), list(sweep.vary)]
        self._key = digest(tuning_key(planned, machine) | {"sweep": asked})
        self.earlier_card = {} if sweep.job.settings.overwrite else self._unfinished()
        self.earlier_trials = read_trials(self._out / TRIALS, swept) if self.earlier_card else []

    def begin(self, card: Mapping[str, Any]) -> None:
        output = OutputFolder(self._out)
        if not (self._out / CARD).exists():
            with writing(self._out):
                output.withdraw()  # The pages are an earlier sweep's.
        write_text(output.working / "swept", "")  # It says that the two files are headrace's own.
        # Another sweep's trials must not pass for these.
        write_trials(self._out / TRIALS, self.earlier_trials, self._params)
        self._write_card(card)

    def note(self, trials: Sequence[Trial]) -> None:
        if time.perf_counter() > self._due:
            write_trials(self._out / TRIALS, trials, self._params)
            self._due = time.perf_counter() + _INTERVAL_SECONDS

    def end(self, card: Mapping[str, Any], trials: Sequence[Trial]) -> dict[str, Any]:
        write_trials(self._out / TRIALS, trials, self._params)
        return self._write_card(card)

    def _write_card(self, card: Mapping[str, Any]) -> dict[str, Any]:
        written = datetime.now(UTC).isoformat(timespec="seconds")
        text = json.dumps(
            {**card, "format": versions.SWEEP, "written": written, "key": self._key},
            indent=1,
            allow_nan=False,
        )
        write_text(self._out / TUNING, text)
        saved: dict[str, Any] = json.loads(text)
        return saved

    def _unfinished(self) -> dict[str, Any]:
        try:
            card = read_json(self._out / TUNING, versions.SWEEP) or {}
        except InputError:
            return {}
        return card if card.get("key") == self._key and card.get("status") != "complete" else {}
