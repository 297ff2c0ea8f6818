"""Tell a webhook once when a regression is confirmed, and once when it is over.

Each alert is stored before it is sent, and marked when it has been, so a restart goes on where the
last run stopped. The file lies with the machine's results.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from ..regression.history.alarms import Incident, worst_first
from ..report import markup
from ..schema.errors import UserError
from ..site import addresses
from ..site.links import is_web_address
from ..site.views import View
from ..store import jsonl
from ..store.digests import digest
from . import http

URL_VARIABLE, FORMAT_VARIABLE = "KERNELZOO_WEBHOOK_URL", "KERNELZOO_WEBHOOK_FORMAT"
NAME = "alerts.jsonl"

_PATIENCE_SECONDS = 5
# Slack takes one message a second, and advises 4,000 characters at most.
_GAP_SECONDS, _MOST_CHARACTERS = 1, 4000
_CUT = "The site has more findings.\n"
# It is the message that is refused, so sending it again would only hold up the next.
_REFUSED = (400, 413, 422)

Alert = dict[str, Any]


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    slack: bool

    @classmethod
    def from_environment(cls) -> Self | None:
        """It also removes the address, so that no measured commit's process inherits it."""
        url, kind = (
            os.environ.pop(URL_VARIABLE, "").strip(),
            os.environ.get(FORMAT_VARIABLE, "").lower(),
        )
        if kind not in ("", "json", "slack"):
            raise UserError(f'{FORMAT_VARIABLE} is {kind!r}; expected "json" or "slack"')
        try:
            host = urlsplit(url).hostname if is_web_address(url) else None
        except ValueError:
            host = None
        if url and not host:
            raise UserError(
                f"{URL_VARIABLE} is not an address that starts with https:// or http://"
            )
        return (
            cls(url, kind == "slack" or (not kind and host == "hooks.slack.com")) if url else None
        )

    def send(self, alert: Alert) -> None:
        body = {"text": _slack_text(alert)} if self.slack else {"format": jsonl.FORMAT, **alert}
        headers = {"Idempotency-Key": alert["id"]}
        http.request("POST", self.url, body, headers, patience_seconds=_PATIENCE_SECONDS)


@dataclass
class _Log:
    alerts: list[Alert] = field(default_factory=list)
    done: set[str] = field(default_factory=set)
    not_before: float = 0

    def apply(self, entry: dict[str, Any]) -> None:
        if "alert" in entry:
            self.alerts.append(
                {key: entry["alert"][key] for key in ("id", "event", "commit", "cases")}
                | entry["alert"]
            )
        elif "done" in entry:
            self.done.add(entry["done"])
        else:
            self.not_before = float(entry["not_before"])


@dataclass(frozen=True)
class Alerts:
    webhook: Webhook
    path: Path
    say: Callable[[str], None]

    def note(self, views: Sequence[View], site_url: str) -> None:
        """Store what has changed since the last alerts. `views` are this machine's."""
        log = self._read()
        last = {alert["commit"]: alert for alert in log.alerts}
        open_alerts = {commit: own for commit, own in last.items() if own["event"] == "regression"}
        new = [
            own for commit, own in _confirmed(views, site_url).items() if commit not in open_alerts
        ]
        if views:
            new += [ended for own in open_alerts.values() if (ended := _ended(own, views))]
        for number, alert in enumerate(new, len(log.alerts)):
            name = digest(str(number), alert["machine"], alert["commit"], alert["event"])[:32]
            jsonl.append(self.path, {"alert": alert | {"id": name}})

    def deliver(self) -> None:
        """In order. What cannot be sent now waits for the next pass."""
        log = self._read()
        waiting = [alert for alert in log.alerts if alert["id"] not in log.done]
        for number, alert in enumerate(waiting if time.time() >= log.not_before else []):
            time.sleep(_GAP_SECONDS * bool(number))
            what = f"the {alert['event']} at {alert['commit'][:8]}"
            try:
                self.webhook.send(alert)
                self.say(f"Told the webhook of {what}")
            except http.HttpError as error:
                if error.wait_seconds:
                    jsonl.append(
                        self.path, {"not_before": time.time() + min(error.wait_seconds, 3600)}
                    )
                if error.status not in _REFUSED:
                    self.say(f"Could not tell the webhook of {what}: {error}. It is kept for later")
                    return
                self.say(f"The webhook refused {what}: {error}. Check {FORMAT_VARIABLE}")
            jsonl.append(self.path, {"done": alert["id"]})

    def _read(self) -> _Log:
        jsonl.replay(self.path, (log := _Log()).apply)
        return log


def _is_confirmed(incident: Incident) -> bool:
    """Compiled code is the same each time, and needs no second look."""
    lead = incident.lead
    return incident.stands and (lead.evidence in ("checked", "crept") or lead.series is None)


def _confirmed(views: Sequence[View], site_url: str) -> dict[str, Alert]:
    """One for each bad commit."""
    found: dict[str, Alert] = {}
    for view in views:
        by_commit: dict[str, list[Incident]] = {}
        for incident in worst_first(filter(_is_confirmed, view.incidents)):
            by_commit.setdefault(incident.span.commits[-1], []).append(incident)
        for commit, own in by_commit.items():
            findings = [incident.finding for incident in own]
            alert = {
                "event": "regression",
                "project": view.source.title,
                "machine": view.track.machine,
                "branch": view.track.branch.name,
                "commit": commit,
                "where": markup.span_lines(own[0].span, view.track.branch),
                "cases": sorted({case for finding in findings for case in finding.cases}),
                "findings": [{"title": f.title, "causes": f.causes} for f in findings],
                "link": site_url + addresses.step_link(view, own[0].lead),
            }
            found.setdefault(commit, alert)
    return found


def _ended(alert: Alert, views: Sequence[View]) -> Alert | None:
    alarms = [
        alarm
        for view in views
        for alarm in view.alarms
        if alert["commit"] in alarm.commits and alarm.effect.case in alert["cases"]
    ]
    if any(alarm.stands for alarm in alarms):
        return None
    outcomes = {alarm.effect.outcome for alarm in alarms}
    how = next((own for own in ("accepted", "retired") if own in outcomes), "recovered")
    gone = not any(alert["commit"] in view.track.branch.place for view in views)
    return alert | {"event": "recovery", "how": "removed from the branch" if gone else how}


def _slack_text(alert: Alert) -> str:
    """Escaping keeps a commit's subject from mentioning a channel or making a link."""
    title = (
        "Regression" if alert["event"] == "regression" else f"No longer standing ({alert['how']})"
    )
    link = f"<{escape(alert['link'], quote=False)}|History>"
    text = ""
    for line in _lines(alert, title):
        line = escape(markup.plain(line)[:500], quote=False)
        if len(text) + len(line) + len(link) + len(_CUT) >= _MOST_CHARACTERS:
            text += _CUT
            break
        text += f"{line}\n"
    return text + link if is_web_address(alert["link"]) else text


def _lines(alert: Alert, title: str) -> Iterator[str]:
    yield f"{title} in {alert['project']} {alert['branch']} on {alert['machine']}"
    yield from alert["where"]
    for finding in alert["findings"]:
        yield f"• {finding['title']}"
        yield from (f"    {cause}" for cause in finding["causes"])
