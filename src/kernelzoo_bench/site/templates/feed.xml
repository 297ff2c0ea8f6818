<?xml version="1.0" encoding="utf-8"?>
<!-- {{ mark }} -->
{% import "parts.html" as parts with context %}
<feed xmlns="http://www.w3.org/2005/Atom">
<id>{{ urn(source.title) }}</id>
<title type="text">{{ source.title }} regressions</title>
<link href="index.html"/>
<author><name>{{ source.title }}</name></author>
<updated>{{ (views | map(attribute="track.newest.date_ms") | max if views else 0) | moment }}</updated>
{% for date_ms, view, incidents in entries %}
{% set bad, first = incidents[0].span.commits[-1], incidents[0].finding %}
<entry>
<id>{{ urn(source.title, view.track.machine, view.track.environment, bad) }}</id>
<title type="text">{{ first | label | capitalize }}: {{ first.title }}, at {{ bad[:8] }} on {{ view.track.machine }}</title>
<link href="{{ parts.case_link(view, first.cases[0]) if first.cases[0] in view.op_of else 'changes.html' }}"/>
<updated>{{ date_ms | moment }}</updated>
<content type="text">{{ bad[:8] }} {{ view.track.branch.subjects[bad] }}
{% for incident in incidents %}

{{ incident.finding | label | capitalize }}: {{ incident.finding.title }}
{% for cause in incident.finding.causes %}
{{ cause }}
{% endfor %}
{{ incident.span.text ~ ". " if incident.span.text }}{{ incident.lead | basis }}
{% endfor %}
</content>
</entry>
{% endfor %}
</feed>
