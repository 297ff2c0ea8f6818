"""Which branches a command follows: the configured ones, and whatever is checked out."""

from typing import Any

from asv import util
from asv.console import log
from asv.repo import NoSuchNameError, get_repo


def followed(conf: Any) -> list[str]:
    repo = get_repo(conf)
    if repo.dvcs != "git":
        return list(conf.branches)

    def exists(name: str) -> bool:
        try:
            repo.get_hash_from_name(name)
        except (NoSuchNameError, util.ProcessError):
            return False
        return True

    branches = []
    for name in map(repo.get_branch_name, conf.branches):
        # A CI checkout often has the remote's branch and no local one.
        if found := next(filter(exists, (name, f"origin/{name}")), None):
            branches.append(found)
        else:
            log.warning(f"The configured branch {name} does not exist here.")
    if repo.is_local_repo(conf.repo) and exists("HEAD"):
        head = repo.get_hash_from_name("HEAD")
        if not any(head in repo.get_branch_commits(branch) for branch in branches):
            branches.append(repo._run_git(["rev-parse", "--abbrev-ref", "HEAD"]).strip())
    if not branches:
        raise util.UserError(f"The repository {conf.repo!r} has no commit to measure.")
    return branches
