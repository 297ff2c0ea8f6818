"""Measuring without anyone at the keyboard: following branches, and filling in a range."""
