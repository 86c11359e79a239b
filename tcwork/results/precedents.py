"""The recorded runs that say something about a choice that was not recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice
from math import gcd
from typing import TYPE_CHECKING

from tcwork.diagnosis.failure_mode import Finding
from tcwork.model.experiment import Experiment
from tcwork.sources.nearby import nearest
from tcwork.sources.recording import Recording

if TYPE_CHECKING:
    from tcwork.results.result import Result

_SHOWN = 3
_MOST_READ = 300  # this keeps the answer under 0.3 s
_WIDEST_ALIGNMENT = 16
_FEWEST_TO_GO_BY = 5000  # in a quick recording, the nearest runs give the wrong outcome one time in twenty


class Precedents:
    def __init__(self, missing: Result, recording: Recording, run: Callable[[Experiment], Result]) -> None:
        self._missing, self._recording, self._run = missing, recording, cache(run)

    @property
    def are_dense(self) -> bool:
        """Whether comparable runs lie close enough to predict an outcome."""
        return len(self._recording) >= _FEWEST_TO_GO_BY

    @cached_property
    def nearest(self) -> list[Result]:
        """Those that show the expected findings, if any nearby does."""
        alike = list(islice(filter(self._shows_findings, self._nearby()), _SHOWN))
        return alike or list(islice(self._nearby(), _SHOWN))

    def comparable(self, expected: Callable[[Experiment], Iterable[Finding]]) -> list[Result]:
        """Those that the rules cannot tell from it, so that their outcome is the best guess at its own."""
        found: list[Result] = []
        misaligned: list[Result] = []  # with the same menus
        for result in filter(self._has_its_vectors, filter(self._reaches_its_sizes, self._nearby())):
            if len(found) == _SHOWN or (found and self._menus_changed(result) > self._menus_changed(found[0])):
                break
            is_aligned = self._is_aligned_alike(result)
            is_wanted = is_aligned or (not self._menus_changed(result) and len(misaligned) < _SHOWN)
            if is_wanted and _faults(expected(result.experiment)) == _faults(self._missing.findings):
                (found if is_aligned else misaligned).append(result)
        # Another engine or algorithm must not vouch for one whose own runs fail.
        has_other_menus = found and self._menus_changed(found[0])
        return [*(result for result in misaligned if has_other_menus and not result.correct), *found]

    def has_resisted_its_fix(self, finding: Finding) -> bool:
        """Whether the nearest run that shows the finding was tried with a change, and none helped."""
        fixes = (result.fix() for result in self.nearest if _faults([finding]) <= _faults(result.findings))
        fix = next(fixes, None)
        return bool(fix and fix.after and not fix.worked)

    def _nearby(self) -> Iterator[Result]:
        return map(self._run, islice(nearest(self._recording, self._missing.experiment), _MOST_READ))

    def _shows_findings(self, result: Result) -> bool:
        return _faults(self._missing.findings) <= _faults(result.findings)

    def _sizes_changed(self, result: Result) -> list[str]:
        changes = result.experiment.changes_from(self._missing.experiment)
        return [name for name in changes if result.experiment.specs()[name].control == "size"]

    def _menus_changed(self, result: Result) -> int:
        return len(result.experiment.changes_from(self._missing.experiment)) - len(self._sizes_changed(result))

    def _is_aligned_alike(self, result: Result) -> bool:
        """133 channels fare like 127, not like 132."""
        names = self._sizes_changed(result)
        ours, theirs = ([getattr(run.experiment, name) for name in names] for run in (self._missing, result))
        return _alignment(ours) == _alignment(theirs)

    def _has_its_vectors(self, result: Result) -> bool:
        """Libraries have other kernels for a matmul in which M, N or K is 1."""
        ours, theirs = self._missing.experiment.fields(), result.experiment.fields()
        return "m" not in ours or all((ours[name] == 1) == (theirs[name] == 1) for name in ("m", "n", "k"))

    def _reaches_its_sizes(self, result: Result) -> bool:
        """A head dimension of 64 that runs says nothing about one of 512."""
        ours, theirs = self._missing.experiment, result.experiment
        return all(getattr(theirs, name) >= getattr(ours, name) for name in ours._capped_sizes)


def _alignment(sizes: Iterable[int]) -> int:
    """A size of 1 is a vector or a single image, and misaligns nothing."""
    return gcd(_WIDEST_ALIGNMENT, *(size for size in sizes if size > 1))


def _faults(findings: Iterable[Finding]) -> set[tuple[str, str]]:
    """With their harm, since one failure mode may be a refusal in one case and only slow in another."""
    return {(finding.id, finding.harm) for finding in findings}
