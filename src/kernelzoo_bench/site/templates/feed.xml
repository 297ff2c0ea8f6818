<?xml version="1.0" encoding="utf-8"?>
<!-- {{ mark }} -->
<feed xmlns="http://www.w3.org/2005/Atom">
<id>{{ urn(source.title) }}</id>
<title type="text">{{ source.title }} regressions</title>
<link href="{{ source.site_url }}index.html"/>
<link rel="self" type="application/atom+xml" href="{{ source.site_url }}regressions.xml"/>
<author><name>{{ source.title }}</name></author>
<updated>{{ ([0] + views | map(attribute="track.newest.date_ms") | list + entries | map(attribute="updated_ms") | list) | max | moment }}</updated>
{% for entry in entries %}
{% set view, first = entry.view, entry.incidents[0] %}
{% set bad = first.span.commits[-1] %}
<entry>
<id>{{ urn(source.title, view.track.machine, view.shown_at(first.lead).environment, bad) }}</id>
<title type="text">{{ first.finding | label | capitalize }}: {{ first.finding.title }}, {{ "by" if first.span.text else "at" }} {{ bad[:8] }} on {{ view.track.machine }}</title>
<link href="{{ source.site_url }}{{ links.step_link(view, first.lead) }}"/>
<published>{{ entry.published_ms | moment }}</published>
<updated>{{ entry.updated_ms | moment }}</updated>
<content type="text">
{%- if first.span.text %}{{ first.span.text }}
{% endif %}
{% for hash in first.span.named %}{{ hash[:8] }} {{ view.track.branch.subjects[hash] }}
{% endfor %}
{% for incident in entry.incidents %}

{{ incident.finding | label | capitalize }}: {{ incident.finding.title }}
{% for cause in incident.finding.causes %}
{{ cause }}
{% endfor %}
{{ incident.lead | basis }}
{% endfor %}
</content>
</entry>
{% endfor %}
</feed>
