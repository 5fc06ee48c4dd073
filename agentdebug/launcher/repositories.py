"""Reads a project's git repository. Nothing here changes the checkout or its index."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from agentdebug.core.errors import Unavailable

_SECONDS = 120


class GitFailed(Unavailable):
    """git is missing, or could not do what it was asked."""


class Commit(NamedTuple):
    id: str
    parents: list[str]
    subject: str


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root

    def _git(self, *arguments: str, given: str = "", index: Path | None = None) -> str:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        environment = {**inherited, "GIT_OPTIONAL_LOCKS": "0", **({"GIT_INDEX_FILE": str(index)} if index else {})}
        settings = ["-c", "core.fsmonitor=false", "-c", "core.splitIndex=false", "-c", f"core.hooksPath={os.devnull}"]
        try:
            done = subprocess.run(
                ["git", "--literal-pathspecs", *settings, *arguments],
                cwd=self.root,
                env=environment,
                input=os.fsencode(given),
                capture_output=True,
                timeout=_SECONDS,
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise GitFailed(f"git could not be run in {self.root}: {error}.") from None
        if done.returncode:
            raise GitFailed(f"git failed in {self.root}: {os.fsdecode(done.stderr).strip()[:300]}")
        return os.fsdecode(done.stdout)

    def _names(self, *arguments: str, index: Path | None = None) -> set[str]:
        return set(self._git(*arguments, "-z", index=index).split("\0")) - {""}

    @cached_property
    def tracked(self) -> set[str]:
        """Returns the files under version control, as paths from the root. It is empty if git cannot read them."""
        try:
            return self._names("ls-files", "--recurse-submodules")
        except GitFailed:
            return set()

    @cached_property
    def tracked_here(self) -> set[str]:
        """Returns the files under version control, without those of submodules."""
        return self._names("ls-files")

    @cached_property
    def untracked(self) -> set[str]:
        """Returns the files that are neither under version control nor ignored."""
        return self._names("ls-files", "--others", "--exclude-standard")

    def commit(self, ref: str) -> str | None:
        """Returns the full id of the commit that a ref names, or None."""
        try:
            return self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}").strip()
        except GitFailed:
            return None

    @cached_property
    def _history(self) -> list[tuple[str, int]]:
        lines = self._git("log", "--first-parent", "--format=%H %ct").splitlines() if self.commit("HEAD") else []
        return [(line.split()[0], int(line.split()[1])) for line in lines]

    def last_before(self, moment: float) -> str | None:
        """Returns the newest commit made by then. Git counts whole seconds, so a commit of that second comes last."""
        earlier = (commit for commit, made in self._history if made + 1 <= moment)
        return next(earlier, None) or next((commit for commit, made in self._history[::-1] if made <= moment), None)

    def between(self, old: str, new: str, limit: int) -> list[Commit]:
        """Returns the commits that `new` has and `old` lacks, each after its parents."""
        options = ["--topo-order", "--reverse", "--no-show-signature", f"--max-count={limit}", "--format=%H %P%x00%s"]
        lines = (line.partition("\0") for line in self._git("log", *options, new, f"^{old}", "--").split("\n") if line)
        plain = ((ids.split(), os.fsencode(subject[:200]).decode(errors="replace")) for ids, _, subject in lines)
        return [Commit(ids[0], ids[1:], subject) for ids, subject in plain]

    def clone(self, commit: str, target: Path) -> None:
        """Checks a commit out into `target`, as a repository that borrows this one's objects."""
        self._git("clone", "--quiet", "--shared", "--no-checkout", "--template=", "--", str(self.root), str(target))
        Repository(target)._git("checkout", "--quiet", "--detach", commit)

    def changed_since(self, commit: str) -> set[str]:
        """Returns the files whose content in the checkout differs from the commit's, also added and deleted ones."""
        with tempfile.TemporaryDirectory(prefix="agentdebug-") as folder:
            index = Path(folder, "index")  # a copy, since a diff refreshes the index
            if (own := self.root / self._git("rev-parse", "--git-path", "index").strip()).exists():
                shutil.copy2(own, index)
            return self._names("diff", "--name-only", "--no-renames", "--no-ext-diff", commit, index=index)

    def export(self, commit: str, names: Iterable[str], target: Path) -> None:
        """Writes the commit's version of these files into `target`, and skips those that the commit lacks."""
        with tempfile.TemporaryDirectory(prefix="agentdebug-") as folder:
            self._git("read-tree", commit, index=(index := Path(folder, "index")))
            wanted = "\0".join(self._names("ls-files", index=index) & set(names))
            self._git("checkout-index", f"--prefix={target}/", "--force", "-z", "--stdin", given=wanted, index=index)
