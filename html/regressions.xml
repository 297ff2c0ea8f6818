<?xml version="1.0" encoding="utf-8"?>
<!-- Generated from the stored results by kernelzoo. Do not edit. -->
<feed xmlns="http://www.w3.org/2005/Atom">
<id>urn:uuid:33b3de0f-960f-55f8-8fec-944c6ec48d85</id>
<title type="text">kernelzoo regressions</title>
<link href="index.html"/>
<link rel="self" type="application/atom+xml" href="regressions.xml"/>
<author><name>kernelzoo</name></author>
<updated>2026-12-31T23:02:22+00:00</updated>
</feed>
