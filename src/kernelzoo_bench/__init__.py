"""The tracker: it measures declared cases and follows them with asv. It knows no kernel."""
