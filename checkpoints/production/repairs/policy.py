"""Decides which paths a repair may touch, and how many people must approve it."""

from collections.abc import Iterable, Sequence

from agentdebug import config
from agentdebug.approvals.review import policy_of
from agentdebug.core.errors import BadInput
from checkpoints.history.diffs import Change
from checkpoints.history.paths import parse_path
from checkpoints.history.values import Path, Value, children
from checkpoints.threads.documents import label_of

_ANY = "*"


def _pattern(text: str) -> Path:
    try:
        return parse_path(text.replace("[*]", '["*"]'))
    except BadInput as problem:
        raise BadInput(f"In the policy of agentdebug.toml, {problem} Use * for any key or index.") from None


def check_config() -> None:
    """Raises `BadInput` if a policy has a path that cannot be parsed."""
    for policy in filter(None, [config.config().policy, *(entry.policy for entry in config.config().sources.values())]):
        for text in [
            *(policy.allow_paths or ()),
            *policy.forbid_paths,
            *(p for rule in policy.rules for p in rule.paths),
        ]:
            _pattern(text)


def _agree(pattern: Path, path: Path) -> bool:
    return all(wanted in (_ANY, key) for wanted, key in zip(pattern, path, strict=False))


def _holds(value: Value, rest: Path) -> bool:
    return not rest or any(rest[0] in (_ANY, key) and _holds(part, rest[1:]) for key, part in children(value) or ())


def _touches(change: Change, patterns: Iterable[str]) -> bool:
    """Tells whether the change touches one of the paths. Replacing a value touches every path inside it."""
    return any(
        _agree(pattern, change.path)
        and any(_holds(side, pattern[len(change.path) :]) for side in (change.old, change.new))
        for pattern in map(_pattern, patterns)
    )


def objection(source: str, changes: Sequence[Change]) -> str | None:
    """Returns why the source's policy forbids these changes, or None if it allows them."""
    policy = policy_of(source)
    allowed = [_pattern(text) for text in policy.allow_paths or ()]
    for change in changes:
        within = any(len(pattern) <= len(change.path) and _agree(pattern, change.path) for pattern in allowed)
        if _touches(change, policy.forbid_paths) or not (within or policy.allow_paths is None):
            return (
                f"The policy of {source!r} does not let a repair change {label_of(change.path) or 'the whole state'}."
            )
    return None


def approvals_for(source: str, changes: Sequence[Change]) -> int:
    policy = policy_of(source)
    touched = [rule.approvals for rule in policy.rules if any(_touches(change, rule.paths) for change in changes)]
    return max([policy.approvals, *touched])
