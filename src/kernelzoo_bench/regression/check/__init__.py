"""Compare two versions of a package by measuring both now, side by side."""
