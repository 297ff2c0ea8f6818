"""The yardstick: measures declared cases and tracks them with asv. It knows no kernel."""
