"""What a stored history has to report: tracks, alarms, waivers and health."""
